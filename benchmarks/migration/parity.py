"""tune beside torchtune 0.6.1, on the same config files: tokens and masks, then losses on a tiny model.

    python benchmarks/migration/parity.py PYTHON_WITH_TORCHTUNE

It exits with 1 on any difference.
"""

import io
import json
import logging
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tuner.cli.main import main as tune

HERE = Path(__file__).parent
TOLERANCE, STEPS, CUT_AT = 1e-3, 5, 192
Job = dict[str, Any]
SPECIAL = {"special_tokens_path": "tokenizer.json"}
BPE = {"path": "vocab.json", "merges_file": "merges.txt", **SPECIAL}
# Each builder, with its family's folder and its files there.
TOKENIZERS = {
    "llama2.llama2": ("llama2", {"path": "tokenizer.model"}),
    "mistral.mistral": ("mistral", {"path": "tokenizer.model"}),
    "gemma.gemma": ("gemma", {"path": "tokenizer.model"}),
    "llama3.llama3": ("llama3", {"path": "tokenizer.model", **SPECIAL}),
    "phi3.phi3_mini": ("phi3", {"path": "tokenizer.model", **SPECIAL}),
    "phi4.phi4": ("phi4", {"vocab_path": "vocab.json", "merges_path": "merges.txt", **SPECIAL}),
    "qwen2.qwen2": ("qwen2", BPE),
    "qwen2_5.qwen2_5": ("qwen2", BPE),
}
DATASETS = {
    "alpaca": ("alpaca_dataset", {}),
    "alpaca, answers only": ("alpaca_cleaned_dataset", {"train_on_input": False}),
    "instruct": ("instruct_dataset", {"column_map": {"input": "instruction", "output": "output"}}),
    "instruct, system": ("samsum_dataset", {"train_on_input": True, "new_system_prompt": "Be brief. "}),
    "openai, system": ("chat_dataset", {"conversation_column": "messages", "conversation_style": "openai"}),
    "sharegpt, system": ("slimorca_dataset", {"train_on_input": True}),
    "text": ("text_completion_dataset", {"column": "output"}),
    "text, no end": ("text_completion_dataset", {"column": "output", "add_eos": False}),
    "preference": ("preference_dataset", {}),
    "stack exchange": ("stack_exchange_paired_dataset", {}),
}
TEMPLATES = [
    None,
    "torchtune.data.SummarizeTemplate",
    "torchtune.data.QuestionAnswerTemplate",
    "torchtune.data.GrammarErrorCorrectionTemplate",
    "torchtune.data.ChatMLTemplate",
    "torchtune.models.llama2.Llama2ChatTemplate",
    {"user": ["<start_of_turn>user\n", "<end_of_turn>\n"], "assistant": ["<start_of_turn>model\n", "<end_of_turn>"]},
]
SHAPE = {"vocab_size": 640, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 64}


def write_rows(root: Path) -> None:
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(200)]
    words += ["café", "日本語", "12345", "it's", "a\nb", "x,\n\n- y", "<s>", "{z}", " "]

    def text() -> str:
        middle = " ".join([rng.choice(syllables), *rng.choices(words, k=rng.randint(2, 14))])
        return rng.choice(["", "", " "]) + middle + rng.choice(["", "", ".", " ", "\n"])

    rows = []
    for _ in range(27):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 2)
        names = {"system": "system", "user": "human", "assistant": "gpt"}
        asked = {"role": "user", "content": text()}
        columns = ["instruction", "output", "dialogue", "summary", "question", "response_j", "response_k", "system"]
        rows.append(
            {name: text() for name in columns}
            | {"input": rng.choice(["", text()]), "messages": [{"role": role, "content": text()} for role in roles]}
            | {"conversations": [{"from": names[role], "value": text()} for role in roles]}
            | {side: [asked, {"role": "assistant", "content": text()}] for side in ("chosen", "rejected")}
        )
    for folder in (root, root / "data" / "rl"):  # where torchtune looks for Stack Exchange's
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "text.txt").write_text("\n".join(text() for _ in range(500)))


def write_model(folder: Path, model_type: str, seed: int = 0) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {"vocab_size": 640, "num_hidden_layers": 2, "rms_norm_eps": 1e-5, "initializer_range": 0.1}
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes, **settings)).save_pretrained(folder)


def settings(root: Path, tokenizer: str, dataset: str, model: str = "llama3") -> dict[str, Any]:
    family, files = TOKENIZERS[tokenizer]
    builder, arguments = DATASETS[dataset]
    is_pairs = dataset in ("preference", "stack exchange")
    return {
        "model": {"_component_": f"torchtune.models.{model}.{model}", **SHAPE}
        | {"intermediate_dim": 96, "max_seq_len": 2048, "rope_base": 10_000, "norm_eps": 1e-5},
        "checkpointer": {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": str(root / f"{model}_model"),
            "checkpoint_files": ["model.safetensors"],
            "output_dir": "${output_dir}",
            "model_type": model.upper(),
        },
        "tokenizer": {"_component_": f"torchtune.models.{tokenizer}_tokenizer"}
        | {key: str(root / family / name) for key, name in files.items()},
        "dataset": {"_component_": f"torchtune.datasets.{builder}", "source": "json", "data_files": "rows.jsonl"}
        | arguments,
        "loss": {
            "_component_": f"torchtune.{'rlhf.loss.DPOLoss' if is_pairs else 'modules.loss.CEWithChunkedOutputLoss'}"
        },
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 2e-3},
        "metric_logger": {
            "_component_": "torchtune.training.metric_logging.DiskLogger",
            "log_dir": "${output_dir}/logs",
        },
        **{"batch_size": 2, "gradient_accumulation_steps": 2, "epochs": 1, "max_steps_per_epoch": STEPS},
        **{"device": "cpu", "dtype": "fp32", "seed": 0, "shuffle": False, "compile": False, "optimizer_in_bwd": False},
        **{"enable_activation_checkpointing": False, "resume_from_checkpoint": False},
    }


def token_jobs(root: Path) -> Iterator[Job]:
    for tokenizer, dataset, limit in product(TOKENIZERS, DATASETS, [None, CUT_AT]):
        if not ("mistral" in tokenizer and "system" in dataset):  # its template refuses a system message
            config = settings(root, tokenizer, dataset)
            config["tokenizer"]["max_seq_len"] = limit and (limit if "alpaca" in dataset else limit // 6)
            if not (limit and dataset in ("preference", "stack exchange")):  # we leave out pairs that the cut spoils
                yield {"name": f"{tokenizer}, {dataset}, max_seq_len {limit}", "settings": config}
    for tokenizer, template in product(TOKENIZERS, TEMPLATES):
        # For Qwen, torchtune refuses ChatML, and ends a row twice when a template removes its system message.
        if not ("qwen" in tokenizer and ("ChatML" in str(template) or "Llama2" in str(template))):
            config = settings(root, tokenizer, "sharegpt, system")
            config["tokenizer"]["prompt_template"] = template
            yield {"name": f"{tokenizer}, template {template}", "settings": config}


def loss_jobs(root: Path) -> Iterator[Job]:
    def job(name: str, recipe: str, config: dict[str, Any], adapter: str | None = None) -> Job:
        return {"name": name, "recipe": f"{recipe}_single_device", "settings": config, "adapter": adapter}

    for model, tokenizer in [("llama3", "llama3.llama3"), ("qwen2", "qwen2_5.qwen2_5")]:
        for dataset, on_input in [("alpaca", True), ("alpaca, answers only", False)]:
            yield job(
                f"{model} full, train_on_input {on_input}", "full_finetune", settings(root, tokenizer, dataset, model)
            )

        def with_lora(dataset: str, model: str = model, tokenizer: str = tokenizer) -> dict[str, Any]:
            config = settings(root, tokenizer, dataset, model)
            config["model"] |= {"_component_": f"torchtune.models.{model}.lora_{model}", "apply_lora_to_mlp": True}
            config["model"] |= {
                "lora_attn_modules": ["q_proj", "v_proj", "output_proj"],
                "lora_rank": 4,
                "lora_alpha": 16,
            }
            schedule = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
            return config | {"lr_scheduler": {"_component_": schedule, "num_warmup_steps": 2}, "clip_grad_norm": 1.0}

        # torchtune trains the adapter from which both then start.
        first = with_lora("instruct") | {"output_dir": str(root / f"{model}_adapter")}
        yield job("", "lora_finetune", first)
        yield job(f"{model} LoRA", "lora_finetune", with_lora("alpaca"), f"{first['output_dir']}/epoch_0")

    pairs = with_lora("preference", "llama3", "llama3.llama3")
    # From an untrained adapter, since our reference is the starting model and theirs is the base.
    first = pairs | {"optimizer": pairs["optimizer"] | {"lr": 0.0}, "output_dir": str(root / "untrained_adapter")}
    yield job("", "lora_dpo", first)
    yield job("llama3 LoRA DPO", "lora_dpo", pairs | {"clip_grad_norm": None}, f"{first['output_dir']}/epoch_0")


def ours(*arguments: str) -> str:
    with redirect_stdout(io.StringIO()) as output:
        status = tune(arguments)
    assert status == 0, arguments
    return output.getvalue()


def compare_tokens(job: Job) -> tuple[int, bool]:
    printed = map(json.loads, ours("data", "--json", "--config", job["config"]).splitlines())
    found = [{key: row[key] for key in ("input_ids", "trained")} for row in printed]
    expected, limit = job["theirs"], job["settings"]["tokenizer"].get("max_seq_len")
    if limit and "qwen" in job["name"] and "text" not in job["name"]:
        for row in expected:  # with a limit, torchtune masks the end token of rows that it did not cut
            row["trained"][-1] |= len(row["input_ids"]) < limit
        for row in found + expected:
            row["trained"][-1] &= len(row["input_ids"]) < limit
    expected, found = ([row for row in rows if any(row["trained"])] for rows in (expected, found))
    if found != expected:
        pair = next((pair for pair in zip(found, expected, strict=False) if pair[0] != pair[1]), "in number")
        print(f"DIFFERS: {job['name']}: {pair}")
    return len(found), found == expected


def undo_permutation(adapter: Path) -> None:
    """torchtune reorders a PEFT adapter's query rows for Llama's RoPE even for Qwen, whose rows were in order."""
    trained, exported = torch.load(adapter / "adapter_model.pt"), load_file(adapter / "adapter_model.safetensors")
    for layer in range(SHAPE["num_layers"]):
        name = f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_B.weight"
        exported[name] = trained[f"layers.{layer}.attn.q_proj.lora_b.weight"]
    save_file(exported, adapter / "adapter_model.safetensors")


def compare_losses(job: Job) -> bool:
    output = Path(job["settings"]["output_dir"] + "_ours")
    if job["adapter"] and "qwen" in job["name"]:
        undo_permutation(Path(job["adapter"]))
    start = [f"lora.adapter={job['adapter']}"] if job["adapter"] else []
    ours("run", job["recipe"], "--config", job["config"], f"output_dir={output}", *start)
    found = [json.loads(line)["loss"] for line in (output / "logs" / "metrics.jsonl").read_text().splitlines()]
    apart = max(abs(a - b) for a, b in zip(found, job["theirs"], strict=True))
    print(f"{job['name']}: {len(found)} losses from {found[0]:.4f} to {found[-1]:.4f}, at most {apart:.1e} apart")
    return len(found) == STEPS and apart < TOLERANCE


def compare(python: str, root: Path) -> bool:
    write_rows(root)
    subprocess.run([python, HERE / "vocabularies.py", root / "text.txt", root], check=True)
    write_model(root / "llama3_model", "llama")
    write_model(root / "qwen2_model", "qwen2")
    jobs = [*token_jobs(root), *loss_jobs(root)]
    for number, job in enumerate(jobs):
        job["config"] = str(root / f"{number}.yaml")
        job["settings"].setdefault("output_dir", str(root / f"run_{number}"))
        Path(job["config"]).write_text(yaml.safe_dump(job["settings"]))
    (root / "jobs.json").write_text(json.dumps(jobs))
    ran = subprocess.run([python, HERE / "theirs.py", root / "jobs.json"], capture_output=True, text=True)
    if ran.returncode:
        sys.exit(ran.stderr[-3000:])
    jobs = json.loads((root / "jobs.json").read_text())

    counts, same = zip(*(compare_tokens(job) for job in jobs if "recipe" not in job), strict=True)
    print(f"tokens and masks: the same in {sum(same)} of {len(same)} configs, over {sum(counts):,} sequences")
    return all([*same, *(compare_losses(job) for job in jobs if "recipe" in job and job["name"])])


def main() -> None:
    python = str(Path(shutil.which(sys.argv[1]) or sys.argv[1]).absolute())
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as scratch:
        os.environ |= {"TUNE_CACHE_DIR": f"{scratch}/cache", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.chdir(scratch)
        sys.exit(0 if compare(python, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
