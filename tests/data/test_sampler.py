"""Which rows a step trains, and how they are dealt."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import config_of, prepare, refusal, source_of, write_rows
from tuner.data import Sampler, load_balance, prepare_data
from tuner.errors import UserError

ROWS = 23
LENGTHS = st.lists(st.integers(1, 200), max_size=40)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rows = [{"question": f"q{number}", "answer": "a" * (1 + number * 37 % 90)} for number in range(ROWS)]
    return write_rows(tmp_path_factory.mktemp("sampler") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def samplers(model, path):
    """The samplers of all data-parallel ranks."""
    held = write_rows(path.with_name("val.jsonl"), [{"question": f"v{n}", "answer": "a"} for n in range(ROWS)])
    cfg = config_of(model, path, f"dataset_val.path={held}")
    data = prepare_data(cfg, source_of(model))
    return lambda dp=1, **keys: [Sampler(data, replace(cfg, **keys), dp_rank=rank, dp_size=dp) for rank in range(dp)]


def step_rows(ranks, step):
    return sorted(row for sampler in ranks for batch in sampler.micro_batches(step) for row in batch.row_ids)


def all_steps(ranks, first=1):
    return [step_rows(ranks, step) for step in range(first, ranks[0].total_steps + 1)]


@given(st.integers(1, 30), st.integers(1, 5), st.sampled_from([None, 1, 3]), st.integers(30, 400), st.integers(1, 2))
def test_the_layout_never_changes_a_steps_rows(samplers, rows, dp, batch_size, tokens, pp):
    keys = {"global_batch_size": rows, "epochs": 2}
    ranks = samplers(dp, **keys, batch_size=batch_size, micro_batch_tokens=tokens, pipeline_parallel_dim=pp)
    steps = all_steps(ranks)
    assert steps == all_steps(samplers(**keys))
    for epoch in (1, 2):
        trained = [row for step, ids in enumerate(steps, 1) if ranks[0].epoch(step) == epoch for row in ids]
        assert sorted(trained) == list(range(ROWS))
    for batch in ranks[0].micro_batches(1):
        assert len(batch.row_ids) <= (batch_size or rows) and (len(batch.row_ids) == 1 or len(batch.tokens) <= tokens)


def test_order_follows_the_seed_and_the_epoch(samplers):
    keys = {"global_batch_size": 10, "epochs": 2}
    first = all_steps(samplers(**keys))
    assert first[:3] != first[3:] and first != all_steps(samplers(**keys, seed=1))
    assert all_steps(samplers(**keys, shuffle=False)) == [list(range(10)), list(range(10, 20)), [20, 21, 22]] * 2


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        ({}, 32),
        ({"micro_batch_tokens": 99}, 32),
        ({"batch_size": 2}, 6),
        ({"gradient_accumulation_steps": 4}, 12),
        ({"batch_size": 2, "gradient_accumulation_steps": 4}, 24),
        ({"batch_size": 2, "global_batch_size": 7}, 7),
    ],
)
def test_rows_per_step(samplers, keys, rows):
    assert samplers(3, **keys)[0].rows_per_step == rows


def test_limits_on_steps(samplers, said):
    [sampler] = samplers(global_batch_size=4, epochs=3, max_steps_per_epoch=2, max_steps=5)
    assert [sampler.epoch(step) for step in range(1, sampler.total_steps + 1)] == [1, 1, 2, 2, 3]
    assert "Raise epochs" not in said.text
    assert samplers(global_batch_size=4, max_steps=50)[0].total_steps == 6 and "Raise epochs" in said.text


def test_a_rank_may_have_no_rows_and_a_pipeline_gets_enough_micro_batches(samplers):
    assert [len(sampler.micro_batches(1)) for sampler in samplers(3, global_batch_size=2)] == [1, 1, 0]
    assert len(samplers(global_batch_size=20, pipeline_parallel_dim=2)[0].micro_batches(1)) == 8
    assert len(samplers(global_batch_size=5, pipeline_parallel_dim=2)[0].micro_batches(1)) == 5


def test_a_pipeline_starts_and_ends_on_its_shortest_micro_batches(samplers):
    [sampler] = samplers(global_batch_size=8, pipeline_parallel_dim=2)
    lengths = [len(batch.tokens) for batch in sampler.micro_batches(1)]
    top = lengths.index(max(lengths))
    assert lengths == sorted(lengths[:top]) + sorted(lengths[top:], reverse=True)
    assert [lengths[0], lengths[-1]] == sorted(lengths)[:2]


@given(LENGTHS, st.integers(1, 6))
def test_no_rank_is_heavier_than_another_by_more_than_its_shortest_row(lengths, hands):
    dealt = load_balance.deal(lengths, hands)
    assert sorted(row for rows in dealt for row in rows) == list(range(len(lengths)))
    loads = [sum(lengths[row] for row in rows) for rows in dealt]
    assert all(
        load - min(lengths[row] for row in rows) <= min(loads) for rows, load in zip(dealt, loads, strict=True) if rows
    )


@given(LENGTHS, st.integers(1, 500), st.sampled_from([None, 1, 2, 5]), st.integers(1, 8))
def test_micro_batches_keep_every_limit(lengths, tokens, most_rows, fewest):
    groups = load_balance.micro_batches(lengths, tokens, most_rows, fewest)
    assert sorted(row for rows in groups for row in rows) == list(range(len(lengths)))
    assert len(groups) >= min(fewest, len(lengths))
    for rows in groups:
        assert 0 < len(rows) <= (most_rows or len(lengths))
        assert len(rows) == 1 or sum(lengths[row] for row in rows) <= tokens


@given(st.integers(1, 9), st.sampled_from([None, 2]), st.integers(0, 6))
def test_a_resume_continues_as_if_never_stopped(samplers, rows, per_epoch, stop):
    keys = {"global_batch_size": rows, "epochs": 3, "max_steps_per_epoch": per_epoch}
    unbroken, resumed = samplers(**keys), samplers(2, **keys)
    for sampler in resumed:
        sampler.resume(stop, json.loads(json.dumps(unbroken[0].position(stop))))
    assert all_steps(resumed) == all_steps(unbroken)
    assert resumed[0].position(6) == unbroken[0].position(6)


def test_a_resume_with_another_batch_size_trains_each_row_once(samplers):
    before, after = samplers(global_batch_size=4), samplers(global_batch_size=10, epochs=2)
    after[0].resume(2, before[0].position(2))
    assert after[0].total_steps == 2 + 2 + 3
    assert Counter(row for ids in all_steps(before)[:2] + all_steps(after, 3) for row in ids) == dict.fromkeys(
        range(ROWS), 2
    )
    before[0].resume(6, after[0].position(6))
    assert before[0].total_steps == 6


def test_a_resume_on_other_rows_starts_them_from_the_beginning(samplers):
    [sampler] = samplers(global_batch_size=10, shuffle=False)
    sampler.resume(7, {"epoch": 1, "rows": 20, "steps": 7, "data": "other"})
    assert sampler.total_steps == 10 and step_rows([sampler], 8) == list(range(10))


def test_held_out_rows_are_all_dealt_in_as_many_rounds_on_every_rank(samplers):
    rounds = [list(sampler.held_out("val")) for sampler in samplers(30)]
    assert len({len(each) for each in rounds}) == 1 and [[]] in rounds
    assert sorted(row for each in rounds for batches in each for batch in batches for row in batch.row_ids) == list(
        range(ROWS)
    )


def test_a_steps_rows_are_described_by_file_and_line(samplers, path):
    assert samplers(2, global_batch_size=3, shuffle=False)[1].describe_rows(2) == f"{path}, lines 4, 5, 6"


def test_weights_repeat_or_thin_a_set_and_every_row_has_its_turn(model, tmp_path):
    paths = [write_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(8)]) for name in "ab"]
    mix = f"dataset=[{{path: {paths[0]}, weight: 2}}, {{path: {paths[1]}, weight: 0.5}}]"
    data = prepare(model, None, mix)
    first, second = all_steps([Sampler(data, config_of(model, None, mix, "epochs=2"), dp_rank=0, dp_size=1)])
    assert len(first) == len(second) == 20
    assert Counter(first + second) == dict.fromkeys(range(8), 4) | dict.fromkeys(range(8, 16), 1)


@pytest.mark.parametrize(
    ("weight", "limit"), [("1e8", "at most 10000"), ("1e-9", "at least 1e-06"), (".nan", "weight")]
)
def test_a_weight_past_its_limits_is_refused(model, path, weight, limit):
    assert limit in refusal(model, path, f"dataset.weight={weight}")


def test_weights_may_repeat_only_so_many_rows(model, tmp_path):
    cfg = config_of(model, write_rows(tmp_path / "rows.jsonl", [{"text": "a"}] * 5001), "dataset.weight=10000")
    with pytest.raises(UserError, match="repeat 50,004,999 rows, and the limit is 50,000,000"):
        Sampler(prepare_data(cfg, source_of(model)), cfg, dp_rank=0, dp_size=1)
