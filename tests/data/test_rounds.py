"""Ranks run their micro-batches in rounds, and each round waits for its fullest."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import balance
from tests.data.helpers import config_of, source_of
from tuner.core.batch import Row, TokenSequence
from tuner.data import load_balance
from tuner.data.batcher import Batcher


def dealt_by_batchers(model, lengths, ranks, prefix, *settings):
    """Each rank's micro-batches, of rows that share their first `prefix` tokens."""
    rng, rows = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        tokens = np.where(np.arange(length) < prefix, 0, rng.integers(1, 10**6, length))
        rows.append(Row(number, [TokenSequence(number, tokens, np.arange(length) > 0)]))
    cfg, architecture = config_of(model, "unused", *settings), source_of(model).architecture
    batchers = [Batcher(cfg, architecture, dp_rank=rank, dp_size=ranks) for rank in range(ranks)]
    return [batcher.deal(lengths, rows.__getitem__) for batcher in batchers]


@given(
    st.lists(st.integers(1, 600), max_size=60),
    st.integers(1, 5),
    st.integers(1, 1500),
    st.sampled_from([None, 1, 2, 5]),
    st.integers(1, 4),
)
def test_every_row_is_dealt_once_and_every_limit_holds(lengths, ranks, tokens, most_rows, fewest):
    shares = load_balance.micro_batches_by_rank(lengths, ranks, tokens, most_rows, fewest)
    groups, counts = [group for share in shares for group in share], [len(share) for share in shares]
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    assert len(shares) == ranks and max(counts) - min(counts) <= 1
    assert len(groups) >= min(fewest * ranks, len(lengths))
    for group in groups:
        assert 0 < len(group) <= (most_rows or len(lengths))
        assert len(group) == 1 or sum(lengths[row] for row in group) <= tokens


@given(st.lists(st.integers(2, 60), max_size=30), st.integers(1, 4), st.integers(0, 12))
def test_the_ranks_together_train_every_row_once_however_much_the_rows_share(model, lengths, ranks, prefix):
    shares = dealt_by_batchers(model, lengths, ranks, prefix, "micro_batch_tokens=100")
    batches = [batch for share in shares for batch in share]
    targets = Counter(batch.row_ids[row] for batch in batches for row in batch.target_rows.tolist())
    assert targets == {row: length - 1 for row, length in enumerate(lengths)}
    assert all(len(batch.tokens) <= 100 * 32 / 31 for batch in batches)  # a saving of under 1/32 is not taken


@pytest.mark.parametrize("longest", [4096, None])
def test_a_rounds_fullest_micro_batch_is_within_five_percent_of_the_mean(longest):
    steps = balance.draw_steps(200, 128, longest)
    assert balance.imbalance(steps, [balance.in_rounds(lengths, 8, 4096) for lengths in steps]) <= 1.05


def test_a_short_header_leaves_the_rounds_even(model):
    (lengths,) = balance.draw_steps(1, 128, 4096)
    shares = dealt_by_batchers(model, lengths, 8, 35, "micro_batch_tokens=4096")
    tokens = np.array([[len(batch.tokens) for batch in share] for share in shares])
    assert tokens.sum() < 0.98 * sum(lengths) and tokens.max(0).sum() <= 1.05 * tokens.mean(0).sum()


def test_a_long_system_prompt_is_counted_once_for_each_micro_batch(model):
    shares = dealt_by_batchers(model, [700] * 16, 2, 600, "micro_batch_tokens=2048")
    assert [len(share) for share in shares] == [1, 1]
