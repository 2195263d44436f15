"""Layouts, TP plans and the cutting of stages and rows: what is refused, and what holds for any input."""

import json
from itertools import combinations_with_replacement, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuner
from tests.support.parity import (
    assert_same_training,
    config_for,
    make_steps,
    our_trainings,
    plain_training,
    with_engine,
)
from tests.support.ranks import on_shared_ranks
from tuner.core.batch import Batch
from tuner.parallel.context_parallel import deal_pieces
from tuner.parallel.pipeline_split import balanced_cuts

ATTENTION = {f"model.layers.*.self_attn.{p}_proj": "rowwise" if p == "o" else "colwise" for p in "qkvo"}
MLP = {f"model.layers.*.mlp.{p}_proj": "rowwise" if p == "down" else "colwise" for p in ("gate", "up", "down")}
VOCAB = {"model.embed_tokens": "vocab", "lm_head": "vocab"}


def mlp_plan():
    return MLP


def with_plan(plan):
    return f"tensor_parallel_dim=2 tensor_parallel_plan={json.dumps(plan).replace(' ', '')}"


def check(model, settings, ranks=2):
    cfg = config_for(model, settings)
    return tuner.check_tp_plan(cfg, tuner.find_model(cfg.model).architecture, tuner.check_layout(cfg, ranks))


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ("tensor_parallel_dim=3", 8, r"is 3 .*does not divide the 8 processes.\nSet it to 1, 2, 4 or 8.*node 6"),
        ("tensor_parallel_dim=2", 1, r"--nproc_per_node 2"),
        ("tensor_parallel_dim=2 pipeline_parallel_dim=3", 8, r"product, 6"),
        ("data_parallel_shard_dim=2", 4, r"uses 2 of the 4"),
        ("pipeline_parallel_dim=6", 6, r"only 3 layers"),
        (with_plan(None), 2, r"tensor_parallel_plan=auto"),
        (with_plan({"model.layers.*.self_attn.qproj": "colwise"}), 2, r"matches no module.*Did you mean .*q_proj"),
        (with_plan(ATTENTION | {"model.layers.*.mlp.up_proj": "colwise"}), 2, r"add `model.layers.\*.mlp.gate_proj"),
        (with_plan({"lm_head": "vocab"}), 2, r"Tied weights.*add `model.embed_tokens: vocab`"),
        (with_plan({"lm_head": "vocb"}), 2, r"Did you mean vocab"),
        (with_plan(dict.fromkeys(MLP, "colwise")), 2, r"down_proj colwise, but it can only be rowwise"),
        (with_plan({"model.norm": "colwise"}), 2, r"can't be sharded"),
        (with_plan({"_component_": f"{__name__}.mlp_plan", "depth": 2}), 2, r"unexpected keyword argument 'depth'"),
        (with_plan({"model.norm": "replicate"}), 2, r"shards nothing"),
        (with_plan(MLP) + " sequence_parallel=true", 2, r"needs every matrix sharded"),
    ],
)
def test_a_bad_layout_or_plan_is_refused(settings, ranks, message, tiny_model):
    with pytest.raises(tuner.UserError, match=message):
        check(tiny_model, settings, ranks)


def test_auto_shards_every_matrix(tiny_model):
    assert check(tiny_model, "tensor_parallel_dim=2") == ATTENTION | MLP | VOCAB


def test_partial_plans_train_as_one_process(tiny_model):
    first_layer = {pattern.replace("*", "0"): style for pattern, style in ATTENTION.items()}
    plans = [{"_component_": f"{__name__}.mlp_plan"}, first_layer | VOCAB]
    steps = make_steps()
    for training in on_shared_ranks(2, our_trainings, [(tiny_model, with_plan(plan), steps) for plan in plans])[0]:
        assert_same_training(training, plain_training(tiny_model, steps))


def _rows_by_global_rank(model):
    def step(engine):
        engine.forward_backward([Batch.from_rows(make_steps()[0][engine.mesh.tp.rank :: 2])])

    with_engine(model, "tensor_parallel_dim=2", step)


def test_other_rows_within_a_tp_group_are_refused(tiny_model):
    with pytest.raises(tuner.UserError, match=r"dp_rank=mesh\.dp_rank"):
        on_shared_ranks(2, _rows_by_global_rank, tiny_model)


@given(st.integers(1, 7), st.floats(0, 5), st.integers(2, 3), st.booleans())
def test_stages_are_as_balanced_as_any_split(layers, head, ranks, interleaved):
    count = ranks * (1 + interleaved)

    def worst(cuts):
        return max(stop - start + head * (i == count - 1) for i, (start, stop) in enumerate(pairwise(cuts)))

    cuts = balanced_cuts([1.0] * layers, head, ranks, count)
    assert (cuts[0], cuts[-1], len(cuts)) == (0, layers, count + 1) and cuts == sorted(cuts)
    others = [[0, *inner, layers] for inner in combinations_with_replacement(range(layers + 1), count - 1)]
    assert worst(cuts) == min(worst(other) for other in others if ranks == 2 or other[2] > other[1])


@given(st.integers(0, 1000), st.integers(1, 12), st.integers(2, 5))
def test_context_ranks_share_tokens_and_attention_evenly(seed, rows, ranks):
    batch = Batch.from_rows(make_steps([rows], seed=seed, longest=400)[0])
    dealt = [
        [token for piece in pieces for token in range(piece.start, piece.stop)] for pieces in deal_pieces(batch, ranks)
    ]
    assert sorted(token for tokens in dealt for token in tokens) == list(range(len(batch.tokens)))
    assert max(map(len, dealt)) - min(map(len, dealt)) <= 2
    keys_seen = [int(batch.position_ids[tokens].sum()) for tokens in dealt]
    assert max(keys_seen) - min(keys_seen) <= 2 * len(batch.tokens)
