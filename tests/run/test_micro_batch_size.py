"""On CPU the automatic micro-batch follows the machine's total memory, and a resumed run keeps its own."""

import json

import numpy as np
import pytest

from tuner.config import load_config
from tuner.core.batch import Row, TokenSequence
from tuner.core.hardware import Hardware, container_limits
from tuner.data.batcher import Batcher
from tuner.models.hub import find_model

ROOMY, CRAMPED = 2**30, 2**20  # bytes, for the tiny model
ROWS = [Row(n, [TokenSequence(n, np.full(250, n), np.ones(250, bool))]) for n in range(8)]


@pytest.fixture
def set_memory(monkeypatch):
    return lambda total: monkeypatch.setattr(Hardware, "memory", lambda _, kind, ranks: total // ranks)


def micro_batch_count(job, *settings, dp_size=1):
    """For 2,000 tokens."""
    cfg = load_config(None, job.overrides(*settings))
    return len(Batcher(cfg, find_model(cfg.model).architecture, dp_rank=0, dp_size=dp_size).micro_batches(ROWS))


def test_it_doubles_only_where_every_rank_has_room_to_spare(job, set_memory, monkeypatch):
    set_memory(ROOMY)
    assert micro_batch_count(job) == 1
    assert micro_batch_count(job, "enable_activation_checkpointing=true") == 2
    assert micro_batch_count(job, "micro_batch_tokens=500") == 4
    assert micro_batch_count(job, dp_size=1024) == 2
    with monkeypatch.context() as patch:
        patch.setattr("tuner.core.devices._MOST_BYTES_FOR_WIDER_PRODUCTS", 2**10)
        assert micro_batch_count(job) == 2
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert micro_batch_count(job, dp_size=2) == 2  # the other machine may have less


@pytest.mark.parametrize(("first", "second", "count"), [(ROOMY, CRAMPED, 1), (CRAMPED, ROOMY, 2)])
def test_a_resumed_run_keeps_its_size_on_another_machine(job, set_memory, tmp_path, first, second, count):
    set_memory(first)
    job.stop_after(1)
    set_memory(second)
    elsewhere = job.at(tmp_path / "elsewhere")
    assert micro_batch_count(job) == count
    assert micro_batch_count(elsewhere, f"resume_from_checkpoint={job.checkpoint(1)}") == count
    assert micro_batch_count(elsewhere) != count


def test_a_run_that_recorded_no_size_keeps_the_usual_one(stopped, set_memory):
    record = json.loads((stopped.out / "run.json").read_text())
    del record["identity"]["cpu_micro_batch_tokens"]
    (stopped.out / "run.json").write_text(json.dumps(record))
    set_memory(ROOMY)
    assert micro_batch_count(stopped) == 2


def test_a_containers_limits_count_from_its_own_group_upwards(tmp_path):
    files = {
        "own": "4:memory:/docker/abc\n3:cpu:/other\n0::/job/step\n",
        "memory/memory.limit_in_bytes": "7\n",
        "job/memory.max": "5\n",
        "job/step/memory.max": "max\n",
        "other/memory.max": "1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert container_limits(tmp_path, tmp_path / "own") == [7, 5]
    assert container_limits(tmp_path, tmp_path / "absent") == []
