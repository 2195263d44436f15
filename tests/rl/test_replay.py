"""The recipe grpo, whole: a plain transformers loop over the logged rollouts must get its losses and gradients."""

import math
from itertools import product

import pytest
import torch

from tests.models import zoo
from tests.objectives.helpers import observed
from tests.parity import oracles
from tests.parity.matrix import FAMILIES, LAYOUTS, is_supported
from tests.rl.replay import (
    GROUP_SIZE,
    MAX_NEW_TOKENS,
    REWARDS,
    Method,
    assert_replays,
    ending_often,
    grpo_job,
    make_prompts,
    rollouts_of,
)
from tests.support.layouts import settings_of
from tests.support.parity import assert_same_tensors, on_layout
from tests.support.tiers import slow
from tests.support.tiny import make_model
from tests.transforms.oracles import fused

LOSSES = ("dapo", "grpo", "dr_grpo", "gspo", "cispo")
SEVERAL = {"iterations": 3, "clip": 0.02, "clip_high": 0.03}
CISPO_SEVERAL = {"iterations": 3, "clip_high": 1.03}
QUICK = [
    Method(),
    Method("grpo", beta=0.3, temperature=0.7, top_k=40, top_p=0.9, **SEVERAL),
    Method("dr_grpo", scale_rewards="none", kd_ratio=0.4),
    Method("gspo", scale_rewards="batch", **SEVERAL),
    Method("cispo", **CISPO_SEVERAL),
    Method(kd_ratio=1),
]
EVERY = [
    Method(loss, beta, **({} if once else CISPO_SEVERAL if loss == "cispo" else SEVERAL))
    for loss, beta, once in product(LOSSES, (0.0, 0.3), (True, False))
] + [Method(top_p=0.5), Method(top_k=5), Method(kd_ratio=1, beta=0.3, temperature=1.4, iterations=2)]
EVERYTHING = Method("gspo", beta=0.3, temperature=0.8, top_k=60, iterations=2, clip=0.02, kd_ratio=0.3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ending_often(make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2, attention_dropout=0.3))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), seed=1, num_hidden_layers=2)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return make_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return zoo.folders_of(FAMILIES, tmp_path_factory)


@pytest.mark.parametrize("method", QUICK + [pytest.param(each, marks=pytest.mark.slow) for each in EVERY], ids=str)
def test_each_loss_trains_as_a_plain_loop_does(method, model, prompts, teacher, tmp_path):
    """The model has dropout, which the plain loop leaves off."""
    job = grpo_job(model, prompts, tmp_path / "run", *method.settings(teacher), "max_steps=6", "save_at_end=false")
    lines = assert_replays(observed(job), job, method, teacher)
    assert len({len(line["completion_ids"]) for line in rollouts_of(job)}) > 2
    assert 0 < sum(line["cut_off_share"] for line in lines) < len(lines)
    if method.iterations > 1 > method.kd_ratio:
        assert any(line["clip_ratio"] for line in lines)


def test_the_reference_of_an_adapter_is_the_adapter_that_it_started_from(model, prompts, teacher, tmp_path):
    method, adapter = Method(beta=2.0), oracles.make_adapter(model, tmp_path / "adapter")
    job = grpo_job(model, prompts, tmp_path / "run", *method.settings(teacher), f"lora.adapter={adapter}")
    lines = assert_replays(observed(job), job, method, teacher, adapter)
    assert lines[0]["kl"] < 1e-9 < lines[-1]["kl"]


def test_the_sampler_s_rounding_is_corrected_for(model, prompts, teacher, tmp_path, monkeypatch):
    """A sampler that reports half the trainer's probability doubles the gradient; no token counts more than thrice."""
    from tuner.generation.request import ActiveRequest

    add, norms = ActiveRequest.add, []
    for factor in (1, 2, 10):
        monkeypatch.setattr(ActiveRequest, "add", lambda self, token, p, f=factor: add(self, token, p - math.log(f)))
        job = grpo_job(model, prompts, tmp_path / str(factor), REWARDS, "max_steps=1", "save_at_end=false")
        job.train()
        norms += job.column("grad_norm")
    assert norms == pytest.approx([norms[0], 2 * norms[0], 3 * norms[0]], rel=1e-4)


def _family_cases():
    """Each family once, on the next layout that it supports; every second one with an adapter."""
    for index, family in enumerate(FAMILIES):
        layouts = LAYOUTS[index % len(LAYOUTS) :] + LAYOUTS
        yield family, next(each for each in layouts if is_supported(family, each, "full")), index % 2 == 1


@pytest.mark.parametrize(("family", "layout", "has_adapter"), slow(*_family_cases()))
def test_a_family_trains_as_a_plain_loop_does(family, layout, has_adapter, folder, prompts, teacher, tmp_path):
    model = ending_often(folder(family))
    adapter = oracles.make_adapter(model, tmp_path / "adapter") if has_adapter else None
    settings = [*EVERYTHING.settings(teacher), *settings_of(layout).split(), "max_steps=4", "save_at_end=false"]
    settings += [f"lora.adapter={adapter}", "lora.tokens=[]"] if adapter else []
    job = grpo_job(model, prompts, tmp_path / "run", *settings)
    rename = fused if FAMILIES[family][0] == "phi3" and adapter else dict
    assert_replays(on_layout(layout, observed, job), job, EVERYTHING, teacher, adapter, rename)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_a_second_iteration_has_the_gradients_of_trl(loss, prompts, teacher, tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    model = ending_often(make_model(tmp_path / "model", num_hidden_layers=2))
    clips = {"clip_high": 1.03} if loss == "cispo" else {"clip": 0.02, "clip_high": 0.03}
    method = Method(loss, beta=0.3, temperature=0.7, iterations=2, **clips)
    job = grpo_job(model, prompts, tmp_path / "run", *method.settings(teacher))
    job.plus("max_steps=1").train()
    moved, lines = zoo.load(job.out / "final"), rollouts_of(job)
    (step,) = observed(job.plus("max_steps=2")).steps

    settings = GRPOConfig(
        output_dir=tmp_path / "trl",
        loss_type="grpo" if loss == "gspo" else loss,
        importance_sampling_level="sequence" if loss == "gspo" else "token",
        **{"beta": method.beta, "temperature": method.temperature, "epsilon": method.clip},
        **{"epsilon_high": method.clip_high, "max_completion_length": MAX_NEW_TOKENS, "num_generations": GROUP_SIZE},
        **{"per_device_train_batch_size": len(lines), "use_cpu": True, "bf16": False, "report_to": []},
        gradient_checkpointing=False,
    )
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<|endoftext|>")
    rows = Dataset.from_list([{"prompt": "a"}] * 2)
    trainer = GRPOTrainer(moved.train(), lambda **_: [], settings, rows, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1

    def padded(key, side):
        pad = torch.nn.utils.rnn.pad_sequence
        ids = [torch.tensor(line[key]) for line in lines]
        return [pad(each, batch_first=True, padding_side=side) for each in (ids, list(map(torch.ones_like, ids)))]

    (prompt_ids, prompt_mask), (ids, mask) = padded("prompt_ids", "left"), padded("completion_ids", "right")
    with torch.no_grad():
        whole = torch.cat([prompt_ids, ids], 1), torch.cat([prompt_mask, mask], 1)
        logits = zoo.load(model)(*whole).logits[:, -ids.shape[1] - 1 : -1] / method.temperature
        start = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]
    inputs = {"prompt_ids": prompt_ids, "prompt_mask": prompt_mask, "completion_ids": ids, "completion_mask": mask}
    inputs |= {"old_per_token_logps": start, "ref_per_token_logps": start, "num_items_in_batch": mask.sum().float()}
    theirs = trainer._compute_loss(moved, inputs | {"advantages": torch.tensor([each["advantage"] for each in lines])})
    theirs.backward()
    assert step.loss == pytest.approx(theirs.item(), rel=1e-4, abs=1e-5)
    gradients = {name: torch.from_numpy(values) for name, values in step.gradients.items()}
    assert_same_tensors(gradients, {name: each.grad for name, each in moved.named_parameters()}, 3e-4, "gradient")
