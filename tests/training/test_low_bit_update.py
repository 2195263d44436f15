"""Low-bit AdamW's code tables, and when its update is compiled."""

import logging
import math
from importlib import import_module

import pytest
import torch

from tests.support.parity import config_for, with_engine
from tuner.core.libraries import quiet_torchao
from tuner.optim.code_tables import LEVELS, code_tables
from tuner.optim.update_compilation import compile_update_for_length

CPU = torch.device("cpu")


@pytest.mark.parametrize("bits", [8, 4])
def test_the_levels_are_torchaos(bits):
    with quiet_torchao():
        formats = import_module(f"torchao.optim.subclass_{bits}bit")
    assert LEVELS[bits] == (list(formats.get_qmap_signed()), list(formats.get_qmap_unsigned()))


def test_the_levels_are_those_that_checkpoints_were_written_with():
    """Whatever torchao does later. Each sum weighs a level by its code, so that a shift shows too."""
    sums = [math.fsum(code * level for code, level in enumerate(table)) for bits in (8, 4) for table in LEVELS[bits]]
    assert sums == pytest.approx([7779.626864, 15267.451114, 42.056, 85.0], rel=1e-7)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_nearest_code_is_that_of_a_search(bits):
    every_bf16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    for table in code_tables(bits, CPU):
        bounds = (table.levels[1:] + table.levels[:-1]) / 2
        edges = torch.cat([bounds, table.levels, every_bf16[every_bf16.abs() <= 1]])
        values = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)])
        assert torch.equal(table.nearest_codes(values), torch.bucketize(values, bounds, out_int32=True))


@pytest.mark.parametrize(
    ("settings", "steps", "compiler", "compiles", "warning"),
    [
        ("max_steps=10", 10**6, "sh", True, ""),
        ("fsdp_cpu_offload=true", 10**6, "sh", True, ""),
        ("fsdp_cpu_offload=true compile=true", 1, "sh", True, ""),
        ("", 100, "absent++", False, ""),
        ("", 10**6, "absent++", False, "the compiler absent++ is not on the PATH"),
        ("compile=false", 10**6, "sh", False, "Set compile=auto"),
    ],
)
def test_the_runs_work_decides_and_a_slow_update_is_announced(
    tiny_model, monkeypatch, caplog, settings, steps, compiler, compiles, warning
):
    def decide(engine):
        compile_update_for_length(engine.optimizer, engine.stages, config_for(tiny_model, settings), steps)
        return engine.optimizer.is_compiled

    monkeypatch.setenv("CXX", compiler)
    with caplog.at_level(logging.WARNING, "tuner"):
        assert with_engine(tiny_model, f"dtype=bf16 {settings}", decide) == compiles
    assert warning in caplog.text and ("uncompiled" in caplog.text) == bool(warning)
