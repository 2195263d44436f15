"""torchtune's own training configs, where they lie beside the checkout."""

import math
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.compat.helpers import metrics, translated, tune, write_rows
from tests.models import zoo
from tests.support.tiers import slow
from tests.support.tiny import public_data
from tuner.compat.migration import without_defaults
from tuner.compat.stock_configs import stock_config
from tuner.config import load_config
from tuner.config.writer import dump
from tuner.errors import UserError

MODEL_TYPES = {"qwen2_5": "qwen2", "phi4": "phi3"}
translated_once = cache(translated)


@pytest.fixture(scope="module")
def configs():
    files = sorted(public_data("torchtune-configs").glob("*/*.yaml"))
    assert len(files) == 119
    return {file: yaml.load(file.read_text(), yaml.CSafeLoader) for file in files}


def recipe_of(file):
    """The command in the file's opening comment names it, except where a job script is the command."""
    named = re.search(r"\b\w+_(single_device|distributed)(?=\W+--config)", file.read_text())
    return named[0] if named else "full_finetune_distributed"


def leaves(values, prefix=""):
    for key, value in values.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


@pytest.mark.parametrize("stride", [5, *slow(1)], ids=["a sample", "all"])
def test_each_validates_and_migrates_to_the_same_config(stride, configs, capsys, tmp_path):
    for file in list(configs)[::stride]:
        result = tune(capsys, "validate", file)
        assert result.status == 0, result.err
        cfg, _ = translated_once(file)
        (tmp_path / "new.yaml").write_text(dump(without_defaults(cfg)))
        assert load_config(tmp_path / "new.yaml") == cfg, file


def test_each_name_has_an_equivalent_of_the_same_method(configs, tmp_path):
    def method(cfg):
        adapter = cfg.lora and (cfg.lora.use_dora, cfg.lora.quantize_base)
        return adapter, bool(cfg.qat), bool(cfg.dpo), bool(cfg.teacher), cfg.tokenizer.format

    for file in configs:
        (tmp_path / "ours.yaml").write_text(stock_config(f"{file.parent.name}/{file.stem}"))
        assert method(translated(tmp_path / "ours.yaml")[0]) == method(translated_once(file)[0]), file


def test_every_key_changes_the_run_or_is_reported_or_refused(configs, tmp_path):
    """Each key is given another value, in a config that has it. Nothing of the translation's own books is used."""
    (tmp_path / "other.safetensors").touch()
    holders = {key: (file, value) for file, values in configs.items() for key, value in leaves(values)}
    assert len(holders) > 90
    for key, (file, value) in holders.items():
        # What is switched off reads none of its keys, and files are checked only where they exist.
        context = []
        if key.startswith("profiler.") and key != "profiler.enabled":
            context.append("profiler.enabled=true")
        if key.startswith(("dataset_val", "batch_size_val")):
            context.append("run_val_every_n_steps=5")
        if "checkpoint_files" in key:
            context.append(f"{key.partition('.')[0]}.checkpoint_dir={tmp_path}")
        if isinstance(value, bool | int | float):
            other = not value if isinstance(value, bool) else 2 * value or 0.25
        else:
            other = "3" if value is None else "[other.safetensors]" if isinstance(value, list) else "/other/place"
        before, _ = translated_once(file, *context)
        try:
            after, said = translated(file, *context, f"{key}={other}")
        except UserError as error:
            after, said = before, str(error)
        named = [key, key.rpartition(".")[0]] if "checkpoint_files." in key or key == "fsdp.cpu_offload" else [key]
        assert after != before or any(re.search(rf"(^|\s){name}(\.0)?( is| \(|,)", said) for name in named), (key, said)


@pytest.fixture(scope="module")
def tiny_of(tmp_path_factory):
    made = {}

    def folder(family):
        kind = "llama" if "llama" in family else MODEL_TYPES.get(family, family)
        if kind not in made:
            sizes = zoo.SIZES | {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
            sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
            made[kind] = zoo.make(tmp_path_factory.mktemp(kind), kind, sizes)
        return made[kind]

    return folder


@pytest.mark.parametrize("mixes_tried", ["a sample", *slow("all")])
def test_each_mix_of_recipe_family_and_method_trains(mixes_tried, configs, tiny_of, tmp_path, capsys):
    rows = [{"instruction": f"Add {n}", "input": "", "output": str(n)} for n in range(140)]
    alpaca = write_rows(tmp_path / "alpaca.jsonl", rows)
    pairs = [{"question": str(n), "response_j": "yes", "response_k": "no"} for n in range(140)]
    pairs = write_rows(tmp_path / "pairs.jsonl", pairs)
    mixes = {}
    for file, values in configs.items():
        model = values["model"]
        method = "qlora" in model["_component_"] or model.get("quantize_base", False), model.get("use_dora", False)
        mixes.setdefault((recipe_of(file), file.parent.name, method), file)
    assert len(mixes) > 50

    seen = set()
    for number, ((recipe, family, method), file) in enumerate(mixes.items()):
        if mixes_tried != "all" and {recipe, family, method} <= seen:
            continue
        seen |= {recipe, family, method}
        output, folder = tmp_path / str(number), tiny_of(family)
        overrides = [f"checkpointer.checkpoint_dir={folder}", f"output_dir={output}", "device=cpu"]
        if "multinode" in file.name:  # it is for 16 GPUs
            overrides += ["tensor_parallel_dim=1", "compile=false"]
        if "distillation" in recipe:
            overrides.append(f"teacher_checkpointer.checkpoint_dir={folder}")
        overrides += ["dataset.source=json", f"dataset.data_files={pairs if 'dpo' in recipe else alpaca}"]
        overrides += ["max_steps_per_epoch=1", f"tokenizer.max_seq_len={48 if 'dpo' in recipe else 12}"]
        result = tune(capsys, "run", recipe, "--config", file, *overrides)
        assert result.status == 0, (file, result.err)
        [step] = metrics(output)
        assert math.isfinite(step["loss"]) and step["grad_norm"] > 0, file
        assert list((output / "epoch_0").glob("*.safetensors")), file


@pytest.fixture
def torchtune_python():
    return os.environ.get("TORCHTUNE_PYTHON") or pytest.skip("TORCHTUNE_PYTHON names no interpreter with torchtune")


def test_the_releases_configs_validate_or_are_refused_by_kind(torchtune_python, capsys):
    asking = [torchtune_python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    files = list(Path(subprocess.check_output(asking, text=True).strip(), "recipes", "configs").rglob("*.yaml"))
    assert len(files) > 150
    for file in files:
        status, _, err = tune(capsys, "validate", file)
        if lacking := re.search("vision|11B|ppo", str(file)):
            assert status == 2 and ("PPO" if lacking[0] == "ppo" else "vision") in err, (file, err)
        else:
            assert status == 0, (file, err)


def test_tokens_and_losses_are_the_real_torchtunes(torchtune_python):
    script = Path(__file__).parents[2] / "benchmarks" / "migration" / "parity.py"
    subprocess.run([sys.executable, script, torchtune_python], check=True)
