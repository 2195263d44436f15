"""The chunked delta rule and the convolution before it, against loops over the tokens of random segment trees."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from tests.models.delta_rule_oracle import (
    KEY_SIZE,
    VALUE_SIZE,
    assert_same_function,
    random_inputs,
    recurrence,
    recurrence_over,
)
from tuner.models.delta_net import delta_rule, fla_kernel
from tuner.models.delta_net.causal_conv import CausalConv
from tuner.models.delta_net.delta_rule import chunked_delta_rule
from tuner.models.delta_net.segment_tree import SegmentTree

CPU = torch.device("cpu")


@st.composite
def trees(draw):
    lengths = draw(st.lists(st.integers(1, 11), min_size=1, max_size=6))
    return SegmentTree(lengths, [draw(st.integers(-1, index - 1)) for index in range(len(lengths))], CPU)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(trees(), st.sampled_from([1, 3, 8]), st.integers(1, 9), st.sampled_from([2, 6]), st.sampled_from([0, 1, 1e4]))
def test_chunks_give_the_recurrence(tree, chunk_size, chunks_at_once, value_heads, strongest_decay):
    x = random_inputs(tree, value_heads=value_heads, strongest_decay=strongest_decay)
    with mock.patch.object(delta_rule, "_chunks_of", lambda *_: tree.chunks(chunk_size, chunks_at_once)):
        assert_same_function(chunked_delta_rule(x, tree), recurrence_over(x, tree), x)


def test_whole_chunks_of_equal_keys_stay_accurate():
    """Equal keys written at full strength, with no decay, make the triangular system as hard as it gets."""
    tree = SegmentTree([110, 20], [-1, 0], CPU)
    x = random_inputs(tree, strongest_decay=0.0)
    x.k.data[:], x.log_beta.data[:] = x.k.data[0].clone(), -1e-3
    assert_same_function(chunked_delta_rule(x, tree), recurrence_over(x, tree), x)


def test_a_sequence_that_is_not_finite_reaches_no_other():
    tree = SegmentTree([5, 7, 5], [-1, -1, -1], CPU)
    x = random_inputs(tree)
    qkv, weight, conv = torch.randn(17, 3), torch.randn(3, 4), CausalConv(3, 4)
    clean = chunked_delta_rule(x, tree), conv(qkv, weight, tree)
    for each in (*x, qkv):
        each.data[5:12] = torch.nan
    for found, wanted in zip((chunked_delta_rule(x, tree), conv(qkv, weight, tree)), clean, strict=True):
        assert torch.equal(found[:5], wanted[:5])
        assert torch.equal(found[12:], wanted[12:])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(trees(), st.integers(1, 5))
def test_the_convolution_sees_a_segments_ancestors_and_nothing_else(tree, width):
    torch.manual_seed(0)
    x, weight = torch.randn(tree.starts[-1], 3, requires_grad=True), torch.randn(3, width, requires_grad=True)
    sequences, expected = [], []
    for start, stop, parent in zip(tree.starts, tree.starts[1:], tree.parents, strict=False):
        sequences.append(torch.cat([sequences[parent] if parent >= 0 else torch.zeros(width - 1, 3), x[start:stop]]))
        expected.append(silu(torch.conv1d(sequences[-1].T, weight[:, None], groups=3)).T[start - stop :])
    assert_same_function(CausalConv(3, width)(x, weight, tree), torch.cat(expected), [x, weight])


def stand_in_for_fla(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens):
    """What flash-linear-attention documents for a batch of one, with several sequences."""
    assert use_qk_l2norm_in_kernel
    bounds, results = cu_seqlens.tolist(), []
    for number, (start, stop) in enumerate(zip(bounds, bounds[1:], strict=False)):  # noqa: RUF007
        state = torch.zeros(v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state[number]
        results.append(recurrence([each[0, start:stop] for each in (q, k, v, g, beta.log())], state))
    outputs, finals = zip(*results, strict=True)
    return torch.cat(outputs)[None].to(v.dtype), torch.stack(finals) if output_final_state else None


def forgets_states(*inputs, initial_state, **options):
    return stand_in_for_fla(*inputs, initial_state=None, **options)


def refuses(*inputs, **options):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [(stand_in_for_fla, ""), (forgets_states, "results differ"), (refuses, "out of shared memory")],
)
def test_flash_linear_attention_is_used_only_if_it_agrees(kernel, warning, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__spec__=object()))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))
    warnings = []
    monkeypatch.setattr(fla_kernel.log, "warning", warnings.append)
    with torch.no_grad():  # as in a validation before the first step
        assert fla_kernel.fla_agrees.__wrapped__((1, KEY_SIZE), (2, VALUE_SIZE), CPU) == (not warning)
    assert [warning in each for each in warnings] == ([True] if warning else [])
