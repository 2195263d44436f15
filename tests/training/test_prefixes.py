"""Rows that begin alike are computed once, and train as they would apart."""

import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.models import zoo
from tests.support.parity import assert_same_training, our_trainings, plain_training, with_engine
from tests.support.prefixes import alike, branching_steps
from tests.support.ranks import on_shared_ranks
from tests.support.tiers import slow
from tests.support.tiny import make_model
from tuner.core.batch import Batch, Row, TokenSequence
from tuner.core.prefixes import Sharing
from tuner.data import Sampler, load_balance, prepare_data
from tuner.models.hub import find_model
from tuner.training.prefix_sharing import limit_sharing

# Few tokens, so that sequences share much, end inside one another, and repeat.
SEQUENCES = st.lists(st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=1, max_size=9), max_size=9)


def rows_of(sequences):
    arrays = [map(np.array, zip(*each, strict=True)) for each in sequences]
    return [Row(number, [TokenSequence(number, *each)]) for number, each in enumerate(arrays)]


def contexts(batch):
    """What each target is predicted from, by following the segments' parents."""
    seen = []
    for start, length, parent, _ in batch.segments:
        before = seen[batch.segments[parent].start + batch.segments[parent].length - 1] if parent >= 0 else ()
        seen += [(*before, *batch.tokens[start : stop + 1].tolist()) for stop in range(start, start + length)]
    assert [len(each) - 1 for each in seen] == batch.position_ids.tolist()
    return [seen[position] for position in batch.target_positions]


def beginnings(rows):
    inputs = [row.sequences[0].inputs.tolist() for row in rows]
    return {tuple(tokens[: stop + 1]) for tokens in inputs for stop in range(len(tokens))}


@given(SEQUENCES)
def test_each_beginning_is_laid_out_once_and_each_target_keeps_its_context(sequences):
    rows = rows_of(sequences)
    shared, apart = Batch.from_rows(rows, Sharing()), Batch.from_rows(rows)
    assert contexts(shared) == contexts(apart)
    for name in ("target_tokens", "target_sequences", "target_rows"):
        assert getattr(shared, name).equal(getattr(apart, name))
    saved = len(apart.tokens) - len(beginnings(rows))
    assert len(shared.tokens) == len(apart.tokens) - saved * (saved > len(apart.tokens) / 32)


@given(SEQUENCES, st.integers(1, 20), st.none() | st.integers(1, 4), st.integers(1, 4))
def test_micro_batches_count_a_shared_beginning_once(sequences, most_tokens, most_rows, fewest):
    rows = rows_of(sequences)
    if paths := Sharing().paths([row.sequences[0].inputs for row in rows]):
        rows = [rows[index] for index in paths]
        groups = load_balance.sharing_micro_batches(list(paths.values()), most_tokens, most_rows, fewest)
        assert [index for group in groups for index in group] == list(range(len(rows)))
        assert len(groups) >= min(fewest, len(rows))
        for group in groups:
            assert 0 < len(group) <= (most_rows or len(rows))
            assert len(group) == 1 or len(beginnings([rows[index] for index in group])) <= most_tokens


def test_long_and_short_sequences_of_a_longrope_model_share_nothing():
    rows = rows_of([[(1, True)] * length for length in (4, 5, 7, 9)])
    assert len(Batch.from_rows(rows, Sharing()).tokens) == 8
    assert len(Batch.from_rows(rows, Sharing(long_from=6)).tokens) == 4 + 8


LAYOUTS = {
    1: ["", "enable_activation_checkpointing=true"],
    2: [
        "data_parallel_shard_dim=2",
        "data_parallel_replicate_dim=2",
        "tensor_parallel_dim=2 sequence_parallel=true",
        "pipeline_parallel_dim=2",
        "context_parallel_dim=2",
    ],
}


@pytest.mark.parametrize(("ranks", "size"), [(1, 2), (1, 7), (2, 7), *slow((2, 2))])
def test_gradients_are_those_of_transformers_on_each_row_alone(tiny_model, ranks, size):
    steps = branching_steps()
    assert len(Batch.from_rows(steps[0][:2], Sharing()).tokens) < len(Batch.from_rows(steps[0][:2]).tokens) - 20
    expected = plain_training(tiny_model, steps)
    jobs = [(tiny_model, settings, steps, None, size) for settings in LAYOUTS[ranks]]
    for ours in on_shared_ranks(ranks, our_trainings, jobs)[0]:
        assert_same_training(ours, expected)


@pytest.mark.parametrize("family", ["gemma2", *slow("gemma3")])
def test_windows_and_soft_caps_reach_into_a_shared_prefix(family, tmp_path):
    """The second step's keys are picked again in the backward pass."""
    steps = [branching_steps()[0], alike(7, common=90, own=3, trained_from=85)]
    folder = zoo.make(tmp_path, *zoo.NATIVE[family])
    expected = plain_training(folder, steps)
    jobs = [(folder, layout, steps, None, 7) for layout in ("", "context_parallel_dim=2")]
    for ours in on_shared_ranks(2, our_trainings, jobs)[0]:
        assert_same_training(ours, expected)


def bytes_kept(folder):
    """For the backward pass under CP: of rows that share a prefix, and of one row of as many tokens."""

    def of(batch, engine):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            engine.forward_backward([batch])
        return sum(sizes)

    shared = Batch.from_rows(alike(12, common=600, own=5, trained_from=600), Sharing())
    alone = Batch.from_rows(alike(1, common=len(shared.tokens), own=1, trained_from=600))
    return with_engine(folder, "context_parallel_dim=2", lambda engine: (of(shared, engine), of(alone, engine)))


def test_context_parallelism_keeps_no_copy_of_the_prefixs_keys_for_each_row(tmp_path):
    shared, alone = on_shared_ranks(2, bytes_kept, make_model(tmp_path, max_position_embeddings=1024))[0]
    assert shared < 1.2 * alone


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("settings", "changes", "reason"),
    [
        ("", {}, None),
        ("share_prefixes=false", {}, ""),
        ("lora.dropout=0.1", {}, "because dropout"),
        ("", {"rope_parameters": LONGROPE}, "because the model's LongRoPE"),
    ],
)
def test_the_sampler_shares_unless_told_not_to_or_the_result_would_change(
    tiny_model, chats, settings, changes, reason, caplog
):
    def first_step(engine):
        cfg = engine._cfg
        sampler = Sampler(prepare_data(cfg, find_model(cfg.model)), cfg, dp_rank=0, dp_size=1)
        limit_sharing(sampler.batcher, sampler.data, engine.stages)
        return sampler.micro_batches(1)

    settings += f" dataset.path={chats} dataset.system_prompt={'x' * 300} global_batch_size=6 micro_batch_tokens=900"
    with caplog.at_level(logging.INFO, "tuner"):
        batches = with_engine(tiny_model, settings, first_step, **changes)
    assert len(batches) == (1 if reason is None else 3)
    assert reason in caplog.text if reason else "apart" not in caplog.text
