"""The bundled recipe, from the command line."""

import json
import shutil

import pytest

from tests.support.command import finish, free_port, start_tune, tune
from tests.support.tiers import slow
from tuner.cli.main import main


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "logs/metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("processes", "layout"), [(2, "TP 2"), *slow((8, "FSDP 4 x TP 2"))])
def test_the_70b_config_trains_a_tiny_model(processes, layout, tiny_model, chats, tmp_path):
    overrides = [f"model.path={tiny_model}", f"dataset.path={chats}", f"output_dir={tmp_path}", "max_steps=1"]
    command = ["run", "--nproc_per_node", processes, "full_finetune_distributed", "--config", "llama70b_tp2"]
    done = tune(*command, *overrides, env={"CUDA_VISIBLE_DEVICES": ""})
    assert layout in done.stderr
    [loss] = losses(tmp_path)
    assert 5 < loss < 7  # near chance among 263 tokens
    assert (tmp_path / "final/model.safetensors").exists()


@pytest.mark.slow
def test_a_second_node_needs_no_files_and_changes_nothing(tiny_model, chats, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    shutil.copytree(tiny_model, first / "model")
    shutil.copy(chats, first)
    second.mkdir()
    settings = [
        "model.path=model",
        "dataset.path=chats.jsonl",
        "global_batch_size=8",
        "optimizer.lr=1e-2",
        "device=cpu",
    ]
    flags = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    empty = {"HF_HOME": second / "hub", "TUNE_CACHE_DIR": second / "cache", "HF_HUB_OFFLINE": 1}
    nodes = [
        start_tune("run", *flags, "--node_rank", rank, *settings, f"output_dir={tmp_path / 'two'}", cwd=cwd, env=env)
        for rank, (cwd, env) in enumerate([(first, {}), (second, empty)])
    ]
    try:
        assert [finish(node).stderr for node in nodes][1] == ""
    finally:
        for node in nodes:
            node.kill()

    monkeypatch.chdir(first)
    assert main(["run", *settings, f"output_dir={tmp_path / 'one'}"]) == 0
    assert len(losses(tmp_path / "one")) == 3
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
