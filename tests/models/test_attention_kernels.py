"""The logic around a GPU's attention kernels, as far as a CPU can run it."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from tests.support.parity import assert_same_training, our_training, plain_training
from tests.support.prefixes import alike
from tuner.core.model_inputs import Spans
from tuner.models import attention, attention_kernels, flex_kernel
from tuner.models.attention_kernels import attend, eager_attention
from tuner.models.kernel_check import Heads, find_fault

CPU = torch.device("cpu")
HEADS = Heads(4, 2, 8, torch.float32, CPU)
LENGTHS = st.lists(st.tuples(st.integers(1, 200), st.integers(0, 200)), min_size=1, max_size=4)
REFERENCE = partial(eager_attention, scale=0.3, window=None, cap=None, attention_dropout=None)


def spans_of(lengths):
    """From each span's queries, and the keys before them."""
    keys = [queries + before for queries, before in lengths]
    return Spans.of([queries for queries, _ in lengths], keys, CPU, torch.arange(sum(keys)))


def visible(spans, window):
    masks = [torch.ones(q, k).tril(k - q) for q, k in zip(spans.query_lengths, spans.key_lengths, strict=True)]
    if window:
        masks = [mask.triu(mask.shape[1] - mask.shape[0] - window + 1) for mask in masks]
    return torch.block_diag(*masks).bool()


def inputs_of(spans):
    generator, queries, keys = torch.Generator().manual_seed(0), sum(spans.query_lengths), sum(spans.key_lengths)
    return [torch.randn(shape, generator=generator) for shape in [(queries, 4, 8), (keys, 2, 8), (keys, 2, 8)]]


def plain_capped(q, k, v, mask, scale, cap):
    q, k, v = (x.repeat_interleave(4 // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores = (q @ k.mT * scale / cap).tanh() * cap
    return (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def test_self_attention_has_one_tensor_of_bounds():
    same, longer = spans_of([(3, 0), (2, 0)]), spans_of([(3, 0), (2, 4)])
    assert same.cu_seqlens_q is same.cu_seqlens_k
    assert (longer.cu_seqlens_q.tolist(), longer.cu_seqlens_k.tolist()) == ([0, 3, 5], [0, 3, 9])


@given(LENGTHS, st.integers(1, 600))
def test_groups_hold_every_span_once_and_few_keys(lengths, max_keys):
    spans = spans_of(lengths)
    groups = spans.in_groups(max_keys)
    assert [length for group in groups for length in group.query_lengths] == spans.query_lengths
    assert torch.cat([group.key_index for group in groups]).equal(spans.key_index)
    for group in groups:
        assert len(group.key_index) == group.cu_seqlens_k[-1]
        assert len(group.key_index) <= max_keys or len(group.key_lengths) == 1


def test_a_long_shared_prefix_is_attended_to_in_groups(tiny_model, monkeypatch):
    monkeypatch.setitem(attention._MAX_KEYS_AT_ONCE, "cpu", 1.5)
    keys = []
    monkeypatch.setattr(attention, "attend", lambda q, k, *rest: keys.append(len(k)) or attend(q, k, *rest))
    steps = [alike(12, common=60, own=4, trained_from=50)]
    assert_same_training(our_training(tiny_model, "", steps, size=12), plain_training(tiny_model, steps))
    assert 64 < max(keys) <= 1.5 * (60 + 12 * 4)


@given(LENGTHS, st.none() | st.integers(1, 300))
def test_the_block_mask_lists_just_the_blocks_with_a_visible_key(lengths, window):
    spans = spans_of(lengths)
    mask, expected = flex_kernel.block_mask(spans, window, CPU), visible(spans, window)
    assert create_mask(mask.mask_mod, 1, 1, *expected.shape, device="cpu")[0, 0].equal(expected)
    blocks = torch.nn.functional.max_pool2d(expected[None].float(), 128, ceil_mode=True)[0]
    assert mask.to_dense()[0, 0].bool().equal(blocks.bool())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_given_the_cap_the_mask_and_the_heads(monkeypatch):
    monkeypatch.setattr(flex_kernel, "_compiled", lambda: flex_attention)
    spans = spans_of([(130, 20), (9, 0)])
    q, k, v = inputs_of(spans)
    ours = flex_kernel.flex(q, k, v, flex_kernel.block_mask(spans, 40, CPU), 0.7, 1.5, None)
    torch.testing.assert_close(ours, plain_capped(q, k, v, visible(spans, 40), 0.7, 1.5))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", ["flex", "eager"])
def test_a_sink_is_a_key_without_a_value_in_results_and_gradients(kernel, monkeypatch):
    monkeypatch.setattr(flex_kernel, "_compiled", lambda: flex_attention)
    monkeypatch.setattr(
        "torch.nn.attention.flex_attention._validate_device", lambda *_: None
    )  # its plain form runs here
    spans = spans_of([(130, 20), (9, 0)])
    q, k, v, sinks = inputs = [x.requires_grad_() for x in (*inputs_of(spans), torch.linspace(-1, 4, 4))]
    if kernel == "flex":
        ours = flex_kernel.flex(q, k, v, flex_kernel.block_mask(spans, 40, CPU), 0.7, None, sinks)
    else:
        ours = eager_attention(q, k, v, spans, 0.7, 40, None, None, sinks)
    weights = (torch.einsum("qhd,khd->qhk", q, k.repeat_interleave(2, 1)) * 0.7).exp() * visible(spans, 40)[:, None]
    expected = (
        torch.einsum("qhk,khd->qhd", weights, v.repeat_interleave(2, 1)) / (weights.sum(2) + sinks.exp())[..., None]
    )
    found, wanted = ([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (ours, expected))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("has_gradient", [True, False])
def test_the_check_finds_a_log_sum_exp_without_a_gradient(has_gradient, monkeypatch):
    def kernel(*args, **kwargs):
        mixed, extras = flex_attention(*args, **kwargs)
        return mixed, extras if has_gradient else extras._replace(lse=extras.lse.detach())

    monkeypatch.setattr(flex_kernel, "_compiled", lambda: kernel)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    assert flex_kernel._passes_check.__wrapped__(HEADS, 0.3, 100, None, True) == has_gradient


@pytest.mark.parametrize("window", [None, 50])
def test_eager_attention_holds_a_bounded_number_of_scores(window, monkeypatch):
    monkeypatch.setitem(attention_kernels._SCORES_AT_ONCE, "cpu", 4 * 40 * 300)
    sizes, softmax = [], torch.Tensor.softmax
    monkeypatch.setattr(torch.Tensor, "softmax", lambda x, dim: sizes.append(x.numel()) or softmax(x, dim))
    spans = spans_of([(250, 50), (9, 0)])
    inputs = [x.requires_grad_() for x in inputs_of(spans)]
    ours = eager_attention(*inputs, spans, 0.7, window, 1.5, None)
    assert max(sizes) <= 4 * 40 * 300
    expected = plain_capped(*inputs, visible(spans, window), 0.7, 1.5)
    found, wanted = ([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (ours, expected))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_the_check_passes_a_right_kernel_even_inside_a_checkpoint():
    faults = []

    def block(x):
        if not faults:
            faults.append(find_fault(partial(attend, scale=0.3, window=None), REFERENCE, HEADS))
        return x.exp()

    x = torch.zeros(2, requires_grad=True)
    checkpoint(block, x, use_reentrant=False).sum().backward()
    assert faults == [None]
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (partial(attend, scale=0.3, window=100), "differ"),
        (lambda q, k, v, spans: attend(q, 0.5 * k + 0.5 * k.detach(), v, spans, 0.3, None), "differ"),
        (lambda q, k, v, spans: attend(q, k, v, spans, 0.3, None) * torch.nan, "differ"),
        (lambda q, k, v, spans: q @ k, "RuntimeError"),
    ],
)
def test_the_check_finds_wrong_results_wrong_gradients_and_errors(kernel, fault):
    assert fault in find_fault(kernel, REFERENCE, HEADS)
