"""The native keys that keep torchtune's tokens and steps, and whole runs of a translated config."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

from tests.compat.helpers import metrics, tune, write_rows

FULL = ["model=torchtune.models.llama3_2.llama3_2_1b", "~model.lora_attn_modules", "~model.lora_rank"]
CHAT = {"messages": [{"role": role, "content": text} for role, text in [("user", "Q "), ("assistant", "A")]]}


def shown(capsys, tiny_model, row, *overrides):
    """The first sequence as text, with what is trained between « and »."""
    write_rows(Path("one.jsonl"), [row])
    status, out, err = tune(capsys, "data", "--json", f"model.path={tiny_model}", "dataset.path=one.jsonl", *overrides)
    assert status == 0, err
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    added = err.partition("added to the tokenizer: ")[2].partition("\n")[0]
    tokenizer.add_special_tokens([each.partition(" ")[0] for each in added.split(", ") if each])
    sequence = json.loads(out.splitlines()[0])
    pieces = [tokenizer.decode([token], skip_special_tokens=False) for token in sequence["input_ids"]]
    return "".join(f"«{p}»" if on else p for p, on in zip(pieces, sequence["trained"], strict=True)).replace("»«", "")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("format=qwen2", "<|im_start|>user\nQ <|im_end|>\n«<|im_start|>assistant\nA<|im_end|>»"),
        ("format=phi4", "<|im_start|>user<|im_sep|>Q<|im_end|>«<|im_start|>assistant<|im_sep|>A<|im_end|>»"),
        ("format=phi3", "<|user|>\nQ<|end|>\n«<|assistant|>\nA<|end|>\n»"),
        (
            "format=llama3",
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
            "«<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>»<|end_of_text|>",
        ),
        ("format=llama2 role_tags=llama2", "[INST]Q [/INST]«A<|im_end|>»"),
        ("format=gemma role_tags.user=[Say,.]", "SayQ.«A<|im_end|>»"),
        ("format=qwen2 max_seq_len=14", "<|im_start|>user\nQ <|im_end|>\n«<|im_start|>as»<|im_end|>"),
    ],
)
def test_fixed_formats(config, tiny_model, capsys, overrides, expected):
    assert shown(capsys, tiny_model, CHAT, *(f"tokenizer.{each}" for each in overrides.split())) == expected


def test_columns_prompt_style_and_end_token(config, tiny_model, capsys):
    row = {"instruction": "I", "input": "X", "output": "O", "system": "S"}
    text = shown(capsys, tiny_model, row, "dataset.prompt_style=alpaca", "dataset.columns=[instruction,input,output]")
    assert text.startswith("<|im_start|>user\nBelow is an instruction that describes a task, paired with an input")
    assert "### Instruction:\nI\n\n### Input:\nX\n\n### Response:\n<|im_end|>" in text
    assert shown(capsys, tiny_model, {"text": "abc"}, "dataset.format=text", "dataset.add_end_token=false") == "a«bc»"


def test_a_fixed_format_refuses_what_it_would_lose(config, tiny_model, capsys):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    write_rows(Path("one.jsonl"), [{"messages": [CHAT["messages"][0], call]}])
    result = tune(capsys, "data", f"model.path={tiny_model}", "dataset.path=one.jsonl", "tokenizer.format=qwen2")
    assert result.status == 2 and "one.jsonl, line 1" in result.err and "no place for tools" in result.err


def test_a_run_trains_as_a_plain_loop_with_torchtunes_defaults(config, tiny_model, capsys):
    schedule = "lr_scheduler={_component_: torchtune.training.get_cosine_schedule_with_warmup, num_warmup_steps: 2}"
    overrides = [*FULL, schedule, "lr_scheduler.num_cycles=0.3", "epochs=3"]
    assert tune(capsys, "run", "full_finetune_single_device", "--config", config, *overrides).status == 0

    model, encode = (
        AutoModelForCausalLM.from_pretrained(tiny_model),
        Tokenizer.from_file(f"{tiny_model}/tokenizer.json"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 2, 6, num_cycles=0.3)
    losses = []
    for rows in [range(4), range(4, 8)] * 3:  # the ninth is dropped
        total, count = 0, 0
        for n in rows:
            prompt = encode.encode(f"<|im_start|>user\n{n} + {n}?<|im_end|>\n").ids
            answer = encode.encode(f"<|im_start|>assistant\n{2 * n}<|im_end|>").ids
            labels = torch.tensor([[-100] * len(prompt) + answer])
            total, count = (
                total + model(torch.tensor([prompt + answer]), labels=labels).loss * len(answer),
                count + len(answer),
            )
        (total / count).backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        losses.append(total.item() / count)
    assert [step["loss"] for step in metrics(Path("run"))] == pytest.approx(losses, abs=1e-4)
    last = AutoModelForCausalLM.from_pretrained("run/epoch_2")
    torch.testing.assert_close(last.model.norm.weight, model.model.norm.weight, atol=1e-4, rtol=0)


def test_the_command_resumes_and_its_saved_and_migrated_configs_repeat_it(config, capsys):
    command = ["run", "lora_finetune_single_device", "--config", config]
    assert tune(capsys, *command).status == 0
    first = metrics(Path("run"))
    assert tune(capsys, *command, "epochs=2").status == 0
    assert metrics(Path("run"))[:2] == first
    losses = [step["loss"] for step in metrics(Path("run"))]
    changed = tune(capsys, *command, "epochs=2", "model.lora_alpha=1")
    assert changed.status == 2 and "model.lora_alpha" in changed.err
    assert Path("run/epoch_1/adapter_model.safetensors").exists()
    assert tune(capsys, *command, "checkpointer.checkpoint_dir=run/epoch_1", "output_dir=next").status == 0
    assert metrics(Path("next"))[0]["loss"] < losses[2] < losses[0]

    Path("new.yaml").write_text(tune(capsys, "migrate", config, "epochs=2").out)
    for name, native in {"saved": "run/config.yaml", "migrated": "new.yaml"}.items():
        result = tune(capsys, "run", "--config", native, f"output_dir={name}")
        assert result.status == 0 and "torchtune" not in result.err
        assert [step["loss"] for step in metrics(Path(name))] == losses


def test_generating_and_quantising_use_the_named_weights_and_not_a_runs(config, tiny_model, capsys):
    assert tune(capsys, "run", "--config", config, "optimizer.lr=0.1").status == 0

    def answer(folder, *more):
        settings = [f"checkpointer.checkpoint_dir={folder}", "temperature=0", "max_new_tokens=8", *more]
        result = tune(capsys, "run", "generate", "--config", "generation", *settings)
        assert result.status == 0, result.err
        return result.out

    assert answer(tiny_model, "output_dir=run") == answer(tiny_model) != answer("run/epoch_0")
    base = f"checkpointer.checkpoint_dir={tiny_model}"
    result = tune(capsys, "run", "quantize", "--config", "quantization", base, "output_dir=run")
    assert result.status == 2 and "which holds a run" in result.err


def test_too_few_rows_and_torchtunes_own_state_are_refused(config, capsys):
    result = tune(capsys, "run", "--config", config, "batch_size=8")
    assert result.status == 2 and "a step takes 16 rows, but an epoch has 9" in result.err
    Path("theirs/recipe_state").mkdir(parents=True)
    result = tune(capsys, "run", "--config", config, "output_dir=theirs", "resume_from_checkpoint=True")
    assert result.status == 2 and "a run of torchtune's" in result.err
