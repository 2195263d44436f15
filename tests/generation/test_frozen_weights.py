"""Sampling with adapters folded in, against the passes of training, which the transforms' tests hold to peft."""

import numpy as np
import pytest
import torch

from tests.models import zoo
from tests.support.layouts import settings_of
from tests.support.live_generation import REQUESTS, sample
from tests.support.parity import make_steps, micro_batches, on_layout, with_engine
from tests.support.tiers import slow
from tuner.core.batch import Batch, Row, TokenSequence
from tuner.core.head import Head
from tuner.core.module_mode import eval_mode
from tuner.core.ops.frozen_weights import frozen_weights
from tuner.core.ops.linear import Projection
from tuner.core.params import local
from tuner.generation import completions
from tuner.generation.sampling import Sampling
from tuner.parallel.context_parallel import make_inputs

DORA = "lora.rank=2 lora.use_dora=true lora.dropout=0.1"
QLORA = "lora.rank=2 lora.quantize_base=true"
CASES = [("phi3", DORA), ("qwen3-moe", QLORA)]
CASES += slow(("gpt-oss", "lora.rank=2"), ("deepseek-v3", f"{QLORA} lora.use_dora=true"))


def trained_log_probs(stages, requests, answers):
    sequences = [
        TokenSequence(n, np.array(r.prompt + a.tokens), np.arange(len(r.prompt) + len(a.tokens)) >= len(r.prompt))
        for n, (r, a) in enumerate(zip(requests, answers, strict=True))
    ]
    inputs = make_inputs(Batch.from_rows([Row(each.id, [each]) for each in sequences]), stages.mesh)
    with torch.no_grad(), eval_mode(*stages):
        return stages[0](None, inputs, score=Head.log_probs).tolist()


def sample_after_each_step(folder, settings):
    def steps(engine):
        firsts = []
        for step, rows in enumerate(make_steps((4, 3)), 1):
            engine.begin_step(step, 2)
            engine.forward_backward(micro_batches(rows, engine.mesh))
            engine.update_weights()
            before = {name: local(p.detach()).clone() for name, p in engine.stages.named_parameters()}
            answers = sample(engine, REQUESTS, Sampling(1.0))
            assert all(torch.equal(local(p.detach()), before[name]) for name, p in engine.stages.named_parameters())
            ours = [each for answer in answers for each in answer.log_probs]
            assert ours == pytest.approx(trained_log_probs(engine.stages, REQUESTS, answers), abs=2e-4)
            firsts.append(ours[0])
        assert abs(firsts[0] - firsts[1]) > 1e-3  # the adapters do matter

    with_engine(folder, settings, steps)


@pytest.mark.parametrize("share", [0.2, 0], ids=["copies", "no room for copies"])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_samples_have_the_probabilities_of_training_and_no_weight_changes(name, settings, share, tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "COPIES_SHARE", share)
    sample_after_each_step(zoo.make(tmp_path, *zoo.NATIVE[name]), settings)


@pytest.mark.parametrize(("name", "settings"), slow(("phi3", DORA), ("qwen3-moe", QLORA)))
def test_each_tp_rank_folds_in_its_share(name, settings, tmp_path):
    on_layout("tp2", sample_after_each_step, zoo.make(tmp_path, *zoo.NATIVE[name]), f"{settings_of('tp2')} {settings}")


def test_bf16_keeps_an_adapter_that_merging_would_round_away(tiny_model):
    def products(engine):
        layer = next(m for _, m in engine.stages.named_modules() if isinstance(m, Projection) and m.adapter)
        x = torch.ones(1, layer.in_features, dtype=torch.bfloat16)
        with torch.no_grad():
            layer.weight.fill_(1)[:, ::2] = -1
            layer.adapter.a.fill_(2**-6)
            layer.adapter.b.fill_(2**-6)
            with frozen_weights(engine.stages, 2**30):
                return layer(x)[0, 0].item(), layer.in_features * 2 * 2**-12 * layer.adapter.scale

    ours, expected = with_engine(tiny_model, "lora.rank=2 dtype=bf16", products)
    assert ours == pytest.approx(expected, rel=0.01)
