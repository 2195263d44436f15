"""What a run takes over from the model that it starts from."""

import json
import shutil
from pathlib import Path

import pytest

from tests.evaluation.answering import asked, read_lines, write_lines
from tuner.config import load_config
from tuner.data.preparation import read_data
from tuner.models.hub import find_model


@pytest.fixture
def export(command, tiny_model):
    """A run with a system prompt and an adapter, on a base of its own."""
    shutil.copytree(tiny_model, "base")
    write_lines(Path("sft.jsonl"), [{"prompt": f"{n}?", "completion": "Yes"} for n in range(4)])
    settings = ["dataset.path=sft.jsonl", "dataset.system_prompt=Be brief", "lora.rank=2", "max_steps=1"]
    command("run", "model.path=base", *settings, "optimizer.lr=0.01", "output_dir=sft")
    return Path("sft/final")


def test_the_system_prompt_is_inherited_unless_the_config_sets_another(command, export):
    def tokens(*settings):
        cfg = load_config(None, ["dataset.path=sft.jsonl", "output_dir=unused", *settings])
        return read_data(cfg, find_model(cfg.model)).fingerprint

    trained_with = tokens("model.path=base", "dataset.system_prompt=Be brief")
    assert tokens(f"model.path={export}") == trained_with != tokens("model.path=base")
    assert tokens("model.path=base", f"lora.adapter={export}/adapter") == trained_with
    other = "dataset.system_prompt=Be long"
    assert tokens(f"model.path={export}", other) == tokens("model.path=base", other)
    own = f"dataset.path={write_lines(Path('own.jsonl'), [{'system': 'Mine', 'prompt': '?', 'completion': 'No'}])}"
    assert tokens(f"model.path={export}", own) == tokens("model.path=base", own)

    for name, numbers in [("pairs", range(4)), ("held", [9])]:
        write_lines(Path(f"{name}.jsonl"), [{"prompt": f"{n}?", "chosen": "Yes", "rejected": "No"} for n in numbers])
    settings = ["dataset.path=pairs.jsonl", "dataset_test.path=held.jsonl", "max_steps=1", "output_dir=dpo"]
    command("run", "dpo", f"model.path={export}", *settings)
    inputs = json.loads(Path("dpo/run.json").read_text())["identity"]["data"]
    spelt_out = ["dataset.system_prompt=Be brief", "dataset_test.system_prompt=Be brief", "output_dir=spelt"]
    command("run", "dpo", f"model.path={export}", *settings, *spelt_out)
    assert json.loads(Path("spelt/run.json").read_text())["identity"]["data"] == inputs
    command("eval", "dpo", "max_new_tokens=2")
    for name in ("base", "final"):
        assert read_lines(Path(f"dpo/eval/{name}.jsonl").read_text())[0]["prompt"] == asked("9?", "Be brief")


def test_a_held_out_file_gets_the_system_prompt_that_is_trained(command, tiny_model):
    for name in ("train", "val"):
        write_lines(Path(f"{name}.jsonl"), [{"prompt": name, "completion": "Yes"}])

    def tokens(*settings):
        paths = [f"model.path={tiny_model}", "dataset.path=train.jsonl", "dataset_val.path=val.jsonl", "output_dir=o"]
        cfg = load_config(None, [*paths, *settings])
        return read_data(cfg, find_model(cfg.model)).fingerprint["val"]

    assert tokens() != tokens("dataset.system_prompt=S") == tokens("dataset_val.system_prompt=S")


def test_an_adapter_knows_its_base_outside_the_runs_folder(command, export):
    shutil.copytree(export / "adapter", "copied")
    ask = ["run", "generate", "model.path=copied", "prompt=Hi", "max_new_tokens=2"]
    command(*ask)
    shutil.copy(export / "model.safetensors", "base")
    assert "trained on other weights than" in command(*ask, status=2).err


@pytest.mark.parametrize("kept", [[], ["config.json", "model.safetensors"]])
def test_a_refusal_names_the_key_that_named_the_model_and_quotes_its_path(command, tiny_model, kept):
    Path("model.path").mkdir()
    for name in kept:
        shutil.copy(tiny_model / name, "model.path")
    write_lines(Path("rows.jsonl"), [{"prompt": "?", "completion": "Yes"}])
    settings = [f"model.path={tiny_model}", "output_dir=out"]
    refusal = command("eval", *settings, "dataset_test.path=rows.jsonl", "--model", "./model.path", status=2).err
    assert "--model is " in refusal and "model.path is" not in refusal
    refusal = command("run", *settings, "dataset.path=rows.jsonl", "teacher.path=./model.path", status=2).err
    assert "teacher.path is " in refusal and "/model.path" in refusal
