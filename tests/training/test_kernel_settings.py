"""What compiled kernels need of dynamo and of the GPU, whichever thread runs the backward pass."""

import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from tests.support.parity import config_for, with_engine
from tuner.core.hardware import HARDWARE, Hardware
from tuner.core.ops.kernels import Kernel
from tuner.parallel.compilation import compile_for_length, stable_variants
from tuner.run.metrics.history import memory_metrics
from tuner.transforms import float8


def in_another_thread(function, *args):
    """As on CUDA, where autograd's own thread recomputes a block."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def test_a_kernel_has_its_settings_in_any_thread():
    class Reporting(Hardware):
        def run_kernel(self, function, args, *, compiled):
            return torch._dynamo.config.suppress_errors, torch._dynamo.config.recompile_limit

    kernel = Kernel(abs, varying=1)
    kernel.compiled = kernel.may_fail = True
    with HARDWARE.supplied(Reporting()):
        assert in_another_thread(kernel, torch.zeros(2)) == kernel(torch.zeros(2)) == (True, 64)


def test_a_recomputation_gets_the_variant_that_its_forward_pass_got():
    def variants():
        graphs = []

        def numbering(graph, inputs):
            graphs.append(graph)
            number = torch.tensor(len(graphs))
            return lambda *_: (number,)

        torch._dynamo.reset()
        function = torch.compile(lambda x: x + 1, backend=numbering)  # a second length makes a variant for all lengths
        return [int(in_another_thread(function, torch.zeros(length))) for length in (4, 5, 4)]

    with stable_variants(SimpleNamespace(compiled=True)):
        assert variants() == [1, 2, 1]
    assert variants() == [1, 2, 2]


def test_a_long_run_says_once_that_it_lacks_a_compiler(tiny_model, monkeypatch, caplog):
    def three_steps(engine):
        for step in (1, 2, 3):
            compile_for_length(engine.stages, config_for(tiny_model), step, flops=1e15)

    monkeypatch.setenv("CXX", "absent++")
    with caplog.at_level(logging.WARNING, "tuner"):
        with_engine(tiny_model, "", three_steps)
    assert caplog.text.count("the compiler absent++ is not on the PATH") == 1


def test_float8_accumulates_fast_in_the_forward_pass_only(monkeypatch):
    fast = []

    def scaled_mm(a, b, a_scales, b_scales, out_dtype, use_fast_accum):
        fast.append(use_fast_accum)
        return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(float8, "_has_kernel", lambda left, right: True)
    projection = float8.Projection(16, 16, style="colwise")
    torch.nn.init.ones_(projection.weight)
    float8.Float8().product(torch.ones(4, 16, requires_grad=True), projection).sum().backward()
    assert fast == [True, False]


def test_a_gpus_metrics_have_reserved_memory_and_retries(monkeypatch):
    stats = {"allocated_bytes.all.peak": 2**30, "reserved_bytes.all.peak": 2**31, "num_alloc_retries": 3}
    for module in (torch.cuda, torch.cuda.memory):
        monkeypatch.setattr(module, "memory_stats", lambda device: stats)
    expected = {"peak_memory_gib": 1, "peak_reserved_gib": 2, "allocator_retries": 3}
    assert memory_metrics(torch.device("cuda", 0)) == expected
    assert memory_metrics(torch.device("cpu")).keys() == {"peak_memory_gib"}
