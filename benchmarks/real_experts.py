"""A real model with experts, held to transformers and peft. It exits with status 1 if a check fails.

    python benchmarks/real_experts.py GSM8K_TRAIN_JSONL [--model PATH]

It trains LoRA on the experts alone for a few steps, on CPU in fp32. The usual model needs 16 GiB, and 6 GiB of disk.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from harness import EXPERTS_MODEL, print_table
from peft import PeftModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tuner

Chat = list[dict[str, str]]
ROWS_PER_STEP = 4
HELD_OUT_ROWS = 8
SYSTEM_PROMPT = "Solve the problem step by step."  # Granite's own has today's date, so the figures would change daily


def read_chats(gsm8k: Path, count: int) -> list[Chat]:
    rows = map(json.loads, gsm8k.read_text().splitlines()[:count])
    turns = ({"system": SYSTEM_PROMPT, "user": row["question"], "assistant": row["answer"]} for row in rows)
    return [[{"role": role, "content": content} for role, content in each.items()] for each in turns]


def encode(model: str, chats: list[Chat]) -> list[tuple[Tensor, int]]:
    """Each chat's tokens up to the one that ends the answer, [1, tokens], and the length of its prompt."""
    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(chat)["input_ids"]
        end = tokens.index(tokenizer.eos_token_id, len(prompt)) + 1
        rows.append((torch.tensor([tokens[:end]]), len(prompt)))
    return rows


def load(model: str | Path) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def answer_logits(model: nn.Module, rows: list[tuple[Tensor, int]]) -> Tensor:
    """[answer tokens of all rows, vocabulary], from a row at a time."""
    return torch.cat([model(input_ids=tokens).logits[0, prompt - 1 : -1] for tokens, prompt in rows])


def train(model: str, chats: list[Chat], held_out: list[Chat], output_dir: str) -> tuner.Result:
    return tuner.train(
        *("device=cpu", "dtype=fp32", "compile=false", "shuffle=false", "save_at_end=false"),
        *("lora.rank=8", "lora.targets=[experts]", "optimizer.lr=5e-4", "lr_scheduler.name=constant"),
        model=model,
        dataset=[{"messages": chat} for chat in chats],
        dataset_val=[{"messages": chat} for chat in held_out],
        global_batch_size=ROWS_PER_STEP,
        output_dir=output_dir,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default=EXPERTS_MODEL, help="a hub id or a folder")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    chats = read_chats(args.gsm8k, HELD_OUT_ROWS + args.steps * ROWS_PER_STEP)
    held_out, chats = chats[:HELD_OUT_ROWS], chats[HELD_OUT_ROWS:]
    rows = encode(args.model, held_out)
    labels = torch.cat([tokens[0, prompt:] for tokens, prompt in rows])

    with TemporaryDirectory() as scratch:
        result = train(args.model, chats, held_out, f"{scratch}/run")
        merged_logits = answer_logits(load(result.final), rows)
        base = load(args.model)
        base_logits = answer_logits(base, rows)
        peft_logits = answer_logits(PeftModel.from_pretrained(base, result.final / "adapter"), rows[:2])

    before, after = (result.summary["scores"][key] for key in ("initial_val_loss", "val_loss"))
    their_before, their_after = (
        nn.functional.cross_entropy(each, labels).item() for each in (base_logits, merged_logits)
    )
    error, change = ((each[: len(peft_logits)] - peft_logits).abs().amax(1) for each in (merged_logits, base_logits))
    checks = {
        f"The held-out loss is {before:.6f}, and transformers' {their_before:.6f}.": abs(before - their_before) < 1e-4,
        f"{args.steps} steps on the experts lower it to {after:.6f}.": after < before,
        f"transformers gives the merged model {their_after:.6f}.": abs(after - their_after) < 1e-4,
        # The median token decides, since rounding may send a token with nearly tied experts to the other one.
        f"peft's logits are within {error.median():.1e} of the merged model's for the median token, and "
        f"{error.max():.1e} for all. The adapter moves them by {change.median():.1e}.": (
            error.median() < 1e-3 * change.median()
        ),
    }
    print_table(["result", "check"], [("passed" if passed else "FAILED", text) for text, passed in checks.items()])
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
