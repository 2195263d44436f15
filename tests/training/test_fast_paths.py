"""The choice between kernels, compiled ones on each layout, when `compile: auto` compiles, and the count of FLOPs."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests.support.parity import assert_same_training, make_steps, our_training, plain_training, with_engine
from tests.support.prefixes import branching_steps
from tests.support.ranks import run_ranks
from tests.support.tiers import slow
from tests.support.tiny import make_model
from tuner.assembly.flops import known_peak
from tuner.core.batch import Batch, Row, TokenSequence
from tuner.core.model_inputs import Spans
from tuner.core.ops.kernels import Kernel
from tuner.errors import UserError
from tuner.models.short_attention import attend_short
from tuner.parallel.compilation import compile_for_length


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 30)), min_size=1, max_size=3), st.sampled_from([1, 3]))
@example([(100, 400), (3, 0)], 3)  # too many keys for the weights to be kept
def test_short_attention_and_its_gradients_are_the_masked_softmaxs(spans, group):
    torch.manual_seed(0)
    queries, keys = [n for n, _ in spans], [n + before for n, before in spans]
    shapes = (sum(queries), 2 * group, 4), (sum(keys), 2, 4), (sum(keys), 2, 4)
    q, k, v = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    mask = torch.block_diag(*(torch.ones(n, n + before).tril(before) for n, before in spans)).bool()
    scores = 0.3 * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(group, 1))
    expected = torch.einsum("hqk,khd->qhd", scores.where(mask, -torch.inf).softmax(-1), v.repeat_interleave(group, 1))
    ours, grad = attend_short(q, k, v, Spans(queries, keys, None, None, None), 0.3), torch.randn_like(q)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(expected, inputs, grad))


@pytest.mark.parametrize("prefers_onednn", [False, True])
def test_a_long_shared_prefix_and_padded_logits_give_transformers_gradients(tmp_path, monkeypatch, prefers_onednn):
    """Long enough for the fused kernel or its stand-in, with enough rows for the keys to be gathered twice."""
    monkeypatch.setattr("tuner.models.short_attention.prefers_onednn", lambda _: prefers_onednn)
    model, rng = make_model(tmp_path, vocab_size=512, num_hidden_layers=2), np.random.default_rng(0)
    prefix = rng.integers(0, 512, 400)
    texts = [np.concatenate([prefix, rng.integers(0, 512, 35 + n)]) for n in range(8)]
    steps = [[Row(n, [TokenSequence(n, text, np.arange(len(text)) > 390)]) for n, text in enumerate(texts)]]
    assert_same_training(our_training(model, "", steps, size=8), plain_training(model, steps))


@pytest.mark.parametrize("frozen", [False, True])
def test_flops_are_those_that_torch_counts_in_transformers(tiny_model, frozen):
    from transformers import AutoModelForCausalLM

    def change(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not (frozen and "mlp" in name))

    def step(engine):
        engine.forward_backward([Batch.from_rows([Row(0, [TokenSequence(0, tokens, np.ones(length + 1, bool))])])])
        return engine.utilisation(seconds=2)

    length, tokens = 40, np.arange(41)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager")
    change(model)
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor(tokens[None, :-1])).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    attention = 12 * 3 * 10 * 8 * length**2  # 3 layers of 10 heads of 8, the masked half included
    assert counts[torch.ops.aten.bmm] == pytest.approx(attention, rel=0.01)
    expected = counts[torch.ops.aten.mm] + attention * (length + 1) / (2 * length)
    logged = with_engine(tiny_model, "peak_tflops=0.5", step, change=change)
    assert logged == pytest.approx({"tflops_per_gpu": expected / 2e12, "mfu": expected / 1e12})
    assert "mfu" not in with_engine(tiny_model, "", step)


def test_peaks_are_known_by_the_gpus_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S", "NVIDIA L40", "T4"]
    assert [known_peak(name) for name in names] == [989e12, 756e12, 312e12, 362e12, None, None]
    assert known_peak("NVIDIA H100 80GB HBM3 MIG 1g.10gb") is None


@pytest.mark.parametrize(
    ("setting", "flops", "compiler", "compiles"),
    [("auto", 1e15, "sh", True), ("auto", 1e12, "sh", False), ("auto", 1e15, "-", False), ("false", 1e15, "sh", False)],
)
def test_auto_compiles_a_long_run_if_there_is_a_compiler(tiny_model, monkeypatch, setting, flops, compiler, compiles):
    def decide(engine):
        compile_for_length(engine.stages, engine._cfg, 1, flops)
        assert not engine.stages.compiled
        compile_for_length(engine.stages, engine._cfg, 2, flops)
        return engine.stages[0].model.norm.normalize.compiled

    monkeypatch.setenv("CXX", compiler)
    assert with_engine(tiny_model, f"compile={setting}", decide) == compiles


def test_a_kernel_that_may_fail_runs_uncompiled_and_leaves_dynamo_as_it_was(monkeypatch):
    def broken_compiler(graph, inputs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken_compiler))
    before = torch._dynamo.config.suppress_errors, torch._dynamo.config.recompile_limit
    optional, required = Kernel(lambda x: x + 1, varying=1), Kernel(lambda x: x + 2, varying=1)
    optional.compiled = optional.may_fail = required.compiled = True
    assert optional(torch.zeros(2)).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="no compiler"):
        required(torch.zeros(2))
    assert (torch._dynamo.config.suppress_errors, torch._dynamo.config.recompile_limit) == before


def test_compile_without_a_compiler_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(UserError, match=r"absent\+\+ is not on the PATH"):
        with_engine(tiny_model, "compile=true", print)


def compiled_trainings(folder, layouts, steps):
    """Each layout's training, and how many graphs there are after it and after one more with other lengths."""
    from torch._dynamo.utils import counters
    from torch._inductor import config

    # Probing for vector instructions, and compiling their headers, would take longer than all the rest.
    config.cpp.vec_isa_ok, config.cpp.simdlen, config.compile_threads = False, 0, 1
    results = []
    for layout in layouts:
        training = our_training(folder, f"compile=true {layout}", steps)
        graphs = counters["stats"]["unique_graphs"]
        our_training(folder, f"compile=true {layout}", make_steps(sizes=(6,), seed=1, longest=60))
        results.append((training, graphs, counters["stats"]["unique_graphs"]))
    return results


ON_TWO_RANKS = ["data_parallel_shard_dim=2", "pipeline_parallel_dim=2", "tensor_parallel_dim=2 sequence_parallel=true"]


@pytest.mark.parametrize(("ranks", "layouts"), [(1, [""]), *slow((2, ON_TWO_RANKS))], ids=["one process", "two ranks"])
def test_compiled_kernels_give_transformers_gradients_and_compile_once_for_all_lengths(ranks, layouts, tiny_model):
    steps = [*make_steps(sizes=(5, 1)), branching_steps()[0]]
    by_rank = run_ranks(ranks, compiled_trainings, tiny_model, layouts, steps)
    expected = plain_training(tiny_model, steps)
    for training, _, _ in by_rank[0]:
        assert_same_training(training, expected)
    assert all(after == before > 0 for results in by_rank for _, before, after in results)
