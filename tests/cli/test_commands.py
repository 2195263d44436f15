import argparse
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.command import ROOT
from tuner.cli.main import main
from tuner.config import bundled, load_config
from tuner.launch import torchrun

LEAST = ["model.path=m", "dataset.path=d.jsonl", "output_dir=out"]


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    """`tune` in this process, in an empty folder. Gives standard output, or standard error after a refusal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))

    def tune(*arguments, status=0):
        actual = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status else out

    return tune


def test_light_commands_import_nothing_heavy(tmp_path):
    script = (
        "import sys; from tuner.cli.main import main\n"
        "for words in ['--help', 'ls', 'cp llama8b .', 'cat llama8b']: assert main(words.split()) == 0\n"
        "assert main('run --nproc_per_node 3 --config llama70b_tp2'.split()) == 2\n"
        "assert not {'torch', 'numpy', 'huggingface_hub'} & set(sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    line = (ROOT / "configs" / "llama70b_tp2.yaml").read_text().splitlines().index("tensor_parallel_dim: 2") + 1
    assert f"tensor_parallel_dim is 2 (llama70b_tp2.yaml, line {line}), which does not divide the 3" in done.stderr


def test_everything_listed_can_be_copied(tune):
    names = [line.split()[0] for line in tune("ls").splitlines() if line.startswith("  ")]
    assert {"full_finetune_distributed", "llama70b_tp2", "llama70b_fsdp", "smollm2_135m", "slurm"} <= set(names)
    for name in names:
        tune("cp", name, "copies/")
    assert len(list(Path("copies").iterdir())) == len(names)
    for name in bundled.configs():
        assert "extends" not in Path(f"copies/{name}.yaml").read_text()
        assert load_config(f"copies/{name}.yaml") == load_config(name)


def test_a_copy_opens_with_its_own_command_and_is_never_replaced(tune):
    tune("cp", "llama1b", "my config")
    copy = Path("my config.yaml")
    assert "#   tune run full_finetune_distributed --config 'my config.yaml'\n" in copy.read_text()
    copy.write_text("mine")
    assert "already exists" in tune("cp", "llama8b", copy, status=2)
    assert copy.read_text() == "mine"


def test_cat_prints_a_config_that_loads_again(tune):
    Path("again.yaml").write_text(tune("cat", "llama1b", "seed=3", "~tokenizer.max_seq_len"))
    assert load_config("again.yaml") == load_config("llama1b", ["seed=3", "tokenizer.max_seq_len=null"])
    assert tune("cat", "seed=3", "--config", "llama1b", "~tokenizer") == Path("again.yaml").read_text()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("rn", "Did you mean run?"),
        ("cp llama70b_tp x", "Did you mean llama70b_tp2?"),
        ("cp llama1b", "required: DEST"),
        ("run", "model.path is not set"),
        ("run llama1b", "write --config llama1b"),
        ("run full_finetune_distributed my.yaml", "write --config my.yaml"),
        ("run --confg llama1b", "Did you mean --config?"),
        ("run --config llama1b --max-steps 3", "write max_steps=VALUE"),
        ("run --config llama1b epochs = 3", "not an override"),
        ("run full_finetune --config llama1b", "Did you mean full_finetune_distributed?"),
        ("run --nproc_per_node two --config llama1b", "must be a number of processes"),
        ("run --nnodes 2 --node_rank 2 --config llama1b", "nodes count from 0"),
        ("run --config llama70b_tp2", "does not divide the 1 process"),
        ("validate llama70b_tp2 --nproc_per_node 5", "does not divide the 5 processes"),
        ("validate llama70b_tp2 ~tensor_parallel_plan.model.layers.*.mlp.up_proj", "up_proj"),
        ("validate llama1b optimizer.wieght_decay=0.1", "weight_decay"),
        ("validate llama1b dataset.transform=nowhere.clean", "there is no module nowhere"),
        ("validate llama1b --recipe missing.py", "not a bundled recipe, a file or a module"),
    ],
)
def test_refusals(tune, command, expected):
    message = tune(*command.split(), status=2)
    assert message.startswith("error: ")
    assert expected in message


@pytest.mark.parametrize("name", bundled.configs())
def test_bundled_configs_validate_offline(tune, name, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert tune("validate", name, "--nproc_per_node", 8, "--nnodes", 4).startswith(f"{name} is valid")


@pytest.mark.parametrize("named", ["mine/own_recipe.py", "mine.own_recipe"])
def test_a_recipe_is_a_file_or_a_module(tune, named):
    Path("mine").mkdir()
    Path("mine/own_recipe.py").write_text("def main(cfg): print(cfg.recipe.path.name, cfg.seed, cfg.epochs)")
    untraced = "model.path=none"  # a model of 1B would first be checked against the memory, in another process
    assert tune("run", named, "seed=4", "--config", "llama1b", "epochs=2", untraced) == "own_recipe.py 4 2\n"
    for module in ["mine", "mine.own_recipe"]:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("UserError('no')", 2, "error: no\n"),
        ("RunError('full')", 1, "error: full\n"),
        ("Stopped(15, 'ok')", 143, "ok\n"),
    ],
)
def test_a_recipes_ending_is_its_status(tune, ending, status, message):
    Path("ends.py").write_text(f"from tuner.errors import *\ndef main(cfg): raise {ending}")
    assert tune("run", "./ends.py", *LEAST, status=status) == message
    sys.modules.pop("ends", None)


def test_a_recipe_needs_a_main(tune):
    Path("empty.py").touch()
    assert "has no main(cfg)" in tune("run", "empty.py", *LEAST, status=2)


def test_every_flag_of_torchrun_is_taken():
    from torch.distributed.run import get_args_parser

    ours = argparse.ArgumentParser()
    torchrun.add_flags(ours)
    left_out = {a.dest for a in get_args_parser()._actions if set(a.option_strings) - set(ours._option_string_actions)}
    assert left_out <= {"module", "no_python", "run_path", "signals_to_handle"}


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (138, True), (142, True), (143, False)])
def test_the_slurm_script(tmp_path, status, requeued):
    """With stand-ins for SLURM's programs and for tune."""
    programs = {
        "scontrol": 'if [ "$1" = show ]; then printf "node-a\\nnode-b\\n"; else echo "$@" > requeued; fi',
        "srun": 'SLURM_NODEID=1 "$@"',
        "tune": f'printf "%s\\n" "$@" > arguments; exit {status}',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "node-[a-b]", "SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": "2"}
    typed = "dataset.system_prompt=It's $(touch ran) `touch ran` *"
    done = subprocess.run(
        [shutil.which("bash"), bundled.scripts()["slurm"], "--config", "llama8b", typed],
        cwd=tmp_path,
        env=slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    assert done.returncode == status
    assert (tmp_path / "requeued").exists() == requeued
    *flags, last = (tmp_path / "arguments").read_text().splitlines()
    assert last == typed
    assert " ".join(flags) == (
        "run --node_rank 1 --nnodes 2 --nproc_per_node gpu --rdzv_endpoint node-a:20077 --rdzv_id 77 --config llama8b"
    )


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "tuner").rglob("*.py")}
    assert found == {name for name in listed if not name.startswith("tuner._bundled")}


def test_published_shapes_have_the_published_sizes():
    from tuner.models.families import architecture_of

    shapes = json.loads((ROOT / "tuner/models/published_shapes.json").read_text())
    configs = [load_config(name) for name in bundled.configs()]
    assert {model.path for cfg in configs for model in (cfg.model, cfg.teacher) if model} == set(shapes)
    sizes = [architecture_of(shape, name).parameter_count for name, shape in shapes.items()]
    assert sizes == pytest.approx(
        [
            70.55e9,
            8.03e9,
            1.236e9,
            134.5e6,
            361.8e6,
            7.248e9,
            8.19e9,
            1.0e9,
            14.66e9,
            405.85e9,
            8.954e9,
            34.66e9,
            7.463e9,
            25.23e9,
            20.91e9,
            30.53e9,
            1.335e9,
        ],
        rel=1e-3,
    )
