"""The balancing loss, the selection biases and the metrics of the experts' load, against plain loops."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.models import zoo
from tests.run.harness import Job, tune_export
from tests.support.layouts import settings_of
from tests.support.parity import CLIP, EPS, LR, WEIGHT_DECAY, assert_same_tensors, micro_batches, on_layout, with_engine
from tests.support.prefixes import branching_steps
from tests.support.tiers import slow
from tuner.checkpoint.gather import gather_tensors
from tuner.core.batch import Row, TokenSequence
from tuner.evaluation.report.run_record import read_run
from tuner.models.families import FAMILIES
from tuner.models.families.mistral import mixtral

COEF, RATE = 0.5, 0.02
FIRST, SECOND = branching_steps()
STEPS = [FIRST, SECOND, FIRST[:1]]  # the last leaves ranks with only dummy batches
BIASES = [f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in range(2)]


def our_steps(folder, settings, steps=STEPS, size=3):
    """Each step's metrics and gradients, and the weights after it."""

    def train(engine):
        results = []
        for number, rows in enumerate(steps, 1):
            engine.begin_step(number, len(steps))
            loss = engine.forward_backward(micro_batches(rows, engine.mesh, size))
            gradients = dict(gather_tensors(engine.stages, lambda parameter: parameter.grad))
            engine.update_weights()
            engine.evaluate([micro_batches(steps[0], engine.mesh)])  # which counts for nothing
            results.append(({"loss": loss, **engine.metrics}, gradients, dict(gather_tensors(engine.stages))))
        return results

    return with_engine(folder, settings, train)


@cache
def plain_steps(folder, coef):
    """A sequence at a time. Each step's metrics and gradients, and how often each layer chose each expert."""
    model, results = zoo.load(folder), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, eps=EPS, weight_decay=WEIGHT_DECAY)
    experts, top_k = model.config.num_local_experts, model.config.num_experts_per_tok
    shares = torch.full((experts,), top_k / experts)
    for rows in STEPS:
        losses, routes = [], []
        for sequence in (sequence for row in rows for sequence in row.sequences):
            tokens = torch.tensor(sequence.tokens[: np.flatnonzero(sequence.loss_mask)[-1] + 1])
            output = model(tokens[None, :-1], output_router_logits=True)
            each = torch.nn.functional.cross_entropy(output.logits[0], tokens[1:], reduction="none")
            losses.append(each[sequence.loss_mask[1 : len(tokens)]])
            routes.append(torch.stack(output.router_logits).softmax(-1))
        loss, probabilities = torch.cat(losses).mean(), torch.cat(routes, dim=1)  # [layers, tokens, experts]
        aux_loss = experts * shares @ probabilities.mean((0, 1))
        optimizer.zero_grad()
        (loss + coef * aux_loss).backward()
        gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        chosen = torch.nn.functional.one_hot(probabilities.topk(top_k).indices, experts).sum(2).float()
        shares, loads = chosen.mean((0, 1)), chosen.mean(1) * experts / top_k
        metrics = {"loss": loss, "aux_loss": aux_loss, "max_expert_load": loads.max(), "min_expert_load": loads.min()}
        results.append(({name: value.item() for name, value in metrics.items()}, gradients, chosen.sum(1)))
    return results


@pytest.mark.parametrize(
    "layout",
    ["one ac", "cp2 ep2 ac", *slow("tp2 sp cp2 ep4 ac", "pp2 tp2", "ddp2 fsdp2 ep2", "pp2 cp2 ep2 interleaved")],
)
def test_the_balancing_loss_takes_the_previous_steps_counts(layout, folder):
    ours = on_layout(layout, our_steps, folder("granitemoe"), f"{settings_of(layout)} moe.aux_loss_coef={COEF}")
    for (metrics, gradients, _), (wanted, expected, _) in zip(
        ours, plain_steps(folder("granitemoe"), COEF), strict=True
    ):
        assert metrics == pytest.approx(wanted, rel=1e-5)
        assert_same_tensors(gradients, expected, 1e-4, "gradient")


def test_config_json_turns_on_what_is_transformers_loss_once_a_step_repeats(tmp_path):
    model = zoo.make(tmp_path, *zoo.NATIVE["mixtral"], output_router_logits=True, router_aux_loss_coef=COEF)
    tokens = np.arange(30, 50)
    steps = [[Row(0, [TokenSequence(0, tokens, np.ones(20, bool))])]] * 2
    _, (metrics, gradients, _) = our_steps(model, "optimizer.lr=0", steps)
    theirs = zoo.load(model)
    output = theirs(torch.tensor(tokens[None, :-1]))
    (torch.nn.functional.cross_entropy(output.logits[0], torch.tensor(tokens[1:])) + COEF * output.aux_loss).backward()
    assert metrics["aux_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert_same_tensors(gradients, {name: p.grad for name, p in theirs.named_parameters()}, 1e-4, "gradient")
    assert "aux_loss" not in our_steps(model, "moe.aux_loss_coef=0", steps[:1])[0][0]


def test_a_frozen_router_stays(folder):
    ((_, gradients, weights),) = our_steps(folder("mixtral"), "moe.freeze_router=true", STEPS[:1])
    before = dict(zoo.load(folder("mixtral")).named_parameters())
    routers = {name for name in before if name.endswith("gate.weight")}
    assert routers == before.keys() - gradients.keys() == {n for n in before if torch.equal(before[n], weights[n])}


def with_selection_bias(function, *args):
    """Mixtral then has one. At zero, it routes as transformers' does."""

    def family(hf):
        moe = mixtral(hf).layers[0].feed_forward
        return mixtral(hf).with_feed_forward(replace(moe, router=replace(moe.router, selection_bias=True)))

    with patch.dict(FAMILIES, mixtral=family):
        return function(*args)


@pytest.fixture(scope="module")
def biased(folder, tmp_path_factory):
    return zoo.with_tensors(folder("mixtral"), tmp_path_factory.mktemp("biased"), {n: torch.zeros(4) for n in BIASES})


def test_biases_move_towards_an_even_load_alike_on_every_layout(folder, biased):
    alone = with_selection_bias(our_steps, biased, f"moe.bias_update_rate={RATE}")
    for name, counts in zip(BIASES, plain_steps(folder("mixtral"), 0)[0][2], strict=True):
        direction = (counts.mean() - counts).sign()
        torch.testing.assert_close(alone[0][2][name], RATE * (direction - direction.mean()))
    layout = "pp2 fsdp2 ep2 ac"
    ranks = on_layout(
        layout, with_selection_bias, our_steps, biased, f"{settings_of(layout)} moe.bias_update_rate={RATE}"
    )
    assert_same_tensors(ranks[-1][2], alone[-1][2], 1e-4, "weight")


def test_biases_are_checkpointed_and_exported_in_fp32(biased, chats, tmp_path):
    job = Job(biased, chats, tmp_path / "whole").plus("max_steps=2", "moe.bias_update_rate=0.001", "export_dtype=bf16")
    resumed = job.at(tmp_path / "resumed").plus("save_at_end=true")
    for call in (job.train, lambda: resumed.stop_after(1), resumed.train):
        with_selection_bias(call)
    expected = zoo.stored_tensors(job.out / "final")
    assert all(expected[name].dtype == torch.float32 and expected[name].any() for name in BIASES)
    for export in (resumed.out / "final", tune_export(resumed.checkpoint(2), tmp_path / "export")):
        torch.testing.assert_close(zoo.stored_tensors(export), expected, rtol=0, atol=0)
    assert len(read_run(job.out, "run").curves["max_expert_load"]) == 2
