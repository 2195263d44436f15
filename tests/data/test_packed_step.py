"""Packs from a real file, through the sampler and the engine, against transformers on each document alone."""

import pytest

from tests.data.helpers import assistant, user, write_rows
from tests.support import parity
from tuner.checkpoint.gather import gather_tensors
from tuner.data import Sampler, prepare_data
from tuner.models.hub import find_model


def test_a_step_over_packs_is_that_of_transformers_on_each_document_alone(tiny_model, tmp_path):
    rows = [{"question": f"{n} and {n}?", "answer": "twice " * (n % 4) + str(2 * n)} for n in range(7)]
    rows += [{"text": "Plain words."}, {"messages": [user("Hi"), assistant("Hello"), user("Bye"), assistant("Ciao")]}]
    unpacked = f"dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)} tokenizer.max_seq_len=128"
    packed = f"{unpacked} dataset.packed=true micro_batch_tokens=256"

    def sampler(settings):
        cfg = parity.config_for(tiny_model, settings)
        return Sampler(prepare_data(cfg, find_model(cfg.model)), cfg, dp_rank=0, dp_size=1)

    def step(engine):
        engine.begin_step(1, 1)
        loss = engine.forward_backward(packs.micro_batches(1))
        return loss, dict(gather_tensors(engine.stages, lambda parameter: parameter.grad))

    def loss_of(logits, targets):
        return parity.cross_entropy(logits, targets.long())  # the cache holds 32-bit tokens

    # The oracle's documents never pass through packing, so one that a pack lost or repeated shows too.
    packs, documents = sampler(packed), sampler(unpacked).data.splits["train"]
    assert packs.total_steps == 1 and 1 < len(packs.rows_of(1)) < len(documents) / 2
    alone = [documents.row(row) for row in range(len(rows))]
    [expected] = parity.plain_training(tiny_model, [alone], loss_of).steps
    loss, gradients = parity.with_engine(tiny_model, packed, step)
    assert loss == pytest.approx(expected.loss, rel=1e-5)
    parity.assert_same_tensors(gradients, expected.gradients, 1e-4, "gradient")
