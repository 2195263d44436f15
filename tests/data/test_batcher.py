"""`micro_batch_tokens` holds for a row of many sequences, with the same loss and gradients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import TEMPLATES, assistant, config_of, prepare, source_of, user, write_chats, write_rows
from tests.support import parity
from tuner.checkpoint.gather import gather_tensors
from tuner.core.batch import Row, TokenSequence
from tuner.data import Sampler, prepare_data, prepare_pairs
from tuner.data.batcher import Batcher
from tuner.models.hub import find_model

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=8)


@given(st.lists(st.tuples(SEQUENCES, st.booleans()), max_size=4), st.integers(12, 40), st.booleans())
def test_only_divisible_rows_are_split_and_then_the_limit_holds(model, drawn, limit, shares):
    rows = [
        Row(number, [TokenSequence(0, np.array(each), np.arange(len(each)) > 0) for each in sequences], divisible)
        for number, (sequences, divisible) in enumerate(drawn)
    ]
    cfg = config_of(model, "unused", f"micro_batch_tokens={limit}", f"share_prefixes={shares}")
    batches = Batcher(cfg, source_of(model).architecture, dp_rank=0, dp_size=1).micro_batches(rows)
    for row in rows:
        own = [b.target_tokens[np.array(b.row_ids)[b.target_rows.numpy()] == row.id].tolist() for b in batches]
        assert sorted(token for targets in own for token in targets) == sorted(
            token for sequence in row.sequences for token in sequence.tokens[1:].tolist()
        )
        fits = sum(len(sequence.tokens) for sequence in row.sequences) <= limit
        assert sum(map(bool, own)) == 1 or (row.divisible and not fits)
    for batch in batches:
        # A saving of under 1/32 is not taken.
        assert len(batch.tokens) <= limit * 32 / 31 or [rows[row].divisible for row in batch.row_ids] == [False]


def test_pairs_and_packs_stay_whole(model, chats, tmp_path):
    cfg = config_of(model, write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "chosen": "A", "rejected": "B"}]))
    assert not prepare_pairs(cfg, source_of(model)).splits["train"].row(0).divisible
    assert not prepare(model, chats, "dataset.packed=true").splits["train"].row(0).divisible


@pytest.mark.parametrize("shares", ["true", "false"])
def test_a_step_over_a_split_row_is_that_of_transformers(tiny_model, tmp_path, shares):
    turns = [turn for n in range(4) for turn in (user(f"Q{n}"), assistant(f"A{n}", reasoning="Hm" * 10))]
    path = write_chats(tmp_path / "rows.jsonl", turns)
    settings = f"dataset.path={path} tokenizer.chat_template={TEMPLATES / 'qwen3.jinja'} share_prefixes={shares}"
    settings += " micro_batch_tokens=160"
    cfg = parity.config_for(tiny_model, settings)
    sampler = Sampler(prepare_data(cfg, find_model(cfg.model)), cfg, dp_rank=0, dp_size=1)
    batches = sampler.micro_batches(1)
    assert len(batches) > 1 and max(len(batch.tokens) for batch in batches) <= 160

    def step(engine):
        engine.begin_step(1, 1)
        return engine.forward_backward(batches), dict(gather_tensors(engine.stages, lambda parameter: parameter.grad))

    def loss_of(logits, targets):
        return parity.cross_entropy(logits, targets.long())

    [expected] = parity.plain_training(tiny_model, [[sampler.data.splits["train"].row(0)]], loss_of).steps
    loss, gradients = parity.with_engine(tiny_model, settings, step)
    assert loss == pytest.approx(expected.loss, rel=1e-5)
    parity.assert_same_tensors(gradients, expected.gradients, 1e-4, "gradient")
