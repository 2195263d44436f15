"""GRPO runs on tiny models, and the plain transformers loop that trains on the rollouts which they logged."""

import json
import random
from itertools import groupby
from typing import NamedTuple

import pytest
import torch

from tests.data.helpers import write_rows
from tests.objectives.helpers import read_rows
from tests.parity import oracles
from tests.run.harness import Job
from tests.support.parity import CLIP, EPS, LR, WEIGHT_DECAY, assert_same_tensors

GROUP_SIZE, MAX_NEW_TOKENS = 3, 7
SETTINGS = (
    *("device=cpu", "global_batch_size=2", "shuffle=false", "lr_scheduler.name=constant", "grpo.log_rollouts=all"),
    *(f"optimizer.lr={LR}", f"optimizer.eps={EPS}", f"optimizer.weight_decay={WEIGHT_DECAY}", f"clip_grad_norm={CLIP}"),
    *(f"grpo.group_size={GROUP_SIZE}", f"grpo.max_new_tokens={MAX_NEW_TOKENS}"),
)
REWARDS = f"grpo.rewards=[{__name__}.checksum]"


def checksum(completion_ids, is_flat, **_):
    return [0.1 if flat else sum(tokens) % 11 / 4 for tokens, flat in zip(completion_ids, is_flat, strict=True)]


def make_prompts(path, rows=5, seed=0):
    """Two whole steps, then one that leaves ranks without a prompt. The second prompt's rewards never differ."""
    rng = random.Random(seed)
    texts = [" ".join(str(rng.randrange(1000)) for _ in range(rng.randint(1, 4))) for _ in range(rows)]
    return write_rows(path, [{"prompt": text, "is_flat": index == 1} for index, text in enumerate(texts)])


def ending_often(folder):
    """A random model seldom draws its one end token, so give it many."""
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [258, *range(100, 140)]}))
    return folder


def grpo_job(model, prompts, out, *settings):
    return Job(model, prompts, out, (*SETTINGS, *settings))


def rollouts_of(job):
    return read_rows(job.out / "logs" / "rollouts.jsonl")


def completions_of(job):
    return [(line["step"], line["row"], line["completion_ids"]) for line in rollouts_of(job)]


class Method(NamedTuple):
    """With TRL's defaults. A `kd_ratio` of 1 stands for a run without rewards."""

    loss: str = "dapo"
    beta: float = 0.0
    iterations: int = 1
    clip: float = 0.2
    clip_high: float | None = None
    scale_rewards: str = "group"
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    kd_ratio: float = 0.0

    def settings(self, teacher):
        changed = {key: value for key, value in self._asdict().items() if value != self._field_defaults[key]}
        settings = [f"grpo.{key}={value}" for key, value in changed.items() if key != "kd_ratio"]
        if self.kd_ratio:
            settings.append(f"teacher.path={teacher}")
        if 0 < self.kd_ratio < 1:
            settings.append(f"kd_ratio={self.kd_ratio}")
        return settings if self.kd_ratio == 1 else [*settings, REWARDS]

    def __str__(self):
        return "-".join(each.removeprefix("grpo.") for each in self.settings("t") if each != REWARDS) or "defaults"


def advantages(rewards, scale):
    """`rewards` is [prompts, group size]."""
    deviation = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}[scale]
    return ((rewards - rewards.mean(1, keepdim=True)) / deviation).flatten()


def logits_of(model, line, temperature):
    ids = torch.tensor([line["prompt_ids"] + line["completion_ids"]])
    return model(input_ids=ids[:, :-1]).logits[0, len(line["prompt_ids"]) - 1 :] / temperature


def truncated(logits, tokens, method):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    warped = logits.detach()
    if method.top_k:
        warped = TopKLogitsWarper(method.top_k)(None, warped)
    if method.top_p:
        warped = TopPLogitsWarper(method.top_p)(None, warped)
    kept = warped.isfinite() | torch.nn.functional.one_hot(tokens, logits.shape[1]).bool()
    return logits.masked_fill(~kept, -torch.inf)


class Replay:
    """The loss of one step after another, a completion at a time. It notes what each step should have logged."""

    def __init__(self, method):
        self.method, self.old, self.lines = method, {}, []

    def __call__(self, lines, model, start, teacher):
        method, losses, metrics = self.method, [], {"kl": [], "kd_loss": [], "clip_ratio": [], "entropy": []}
        rewards = torch.tensor([line["reward"] or 0.0 for line in lines], dtype=torch.float64).view(-1, GROUP_SIZE)
        for line, advantage in zip(lines, advantages(rewards, method.scale_rewards).tolist(), strict=True):
            assert line["advantage"] == pytest.approx(advantage, abs=1e-9)
            tokens = torch.tensor(line["completion_ids"])
            ours, reference, theirs = (logits_of(each, line, method.temperature) for each in (model, start, teacher))
            log_prob, whole, reference = (
                each.log_softmax(-1)[range(len(tokens)), tokens]
                for each in (truncated(ours, tokens, method), ours, reference)
            )
            old = self.old.setdefault((line["step"], line["row"], line["sample"]), log_prob.detach())
            ratio = (log_prob - old).mean().exp().expand_as(old) if method.loss == "gspo" else (log_prob - old).exp()
            if method.loss == "cispo":
                policy = -ratio.detach().clamp(max=method.clip_high or 5) * advantage * log_prob
                clipped = (ratio > (method.clip_high or 5)) & (advantage > 1e-9)
            else:
                low, high = 1 - method.clip, 1 + (method.clip_high or method.clip)
                policy = -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
                clipped = ((ratio < low) & (advantage < -1e-9)) | ((ratio > high) & (advantage > 1e-9))
            kl = (log_prob - old).exp() * ((reference - whole).exp() - (reference - whole) - 1)
            kd = torch.nn.functional.kl_div(theirs.log_softmax(-1), ours.softmax(-1), reduction="none").sum(-1)
            losses.append((1 - method.kd_ratio) * policy + method.kd_ratio * kd + method.beta * kl)
            for values, each in zip(metrics.values(), (kl, kd, clipped, -old), strict=True):
                values.append(each.detach().float())
        self._note(lines, rewards, {name: torch.cat(values).mean().item() for name, values in metrics.items()})
        if method.loss in ("grpo", "gspo"):
            return torch.stack([each.mean() for each in losses]).mean()
        total = torch.cat(losses).sum()
        return total / (len(lines) * MAX_NEW_TOKENS if method.loss == "dr_grpo" else sum(map(len, losses)))

    def _note(self, lines, rewards, means):
        method, tokens = self.method, sum(len(line["completion_ids"]) for line in lines)
        line = {"tokens": tokens, "completion_length": tokens / len(lines), "entropy": means["entropy"]}
        line["cut_off_share"] = sum(each["cut_off"] for each in lines) / len(lines)
        if method.kd_ratio < 1:
            line |= {"reward": rewards.mean().item(), "reward_std": rewards.std().item()}
            line["no_signal_share"] = (rewards.amax(1) == rewards.amin(1)).float().mean().item()
        applies = {"kl": method.beta, "kd_loss": method.kd_ratio, "clip_ratio": method.iterations > 1 > method.kd_ratio}
        self.lines.append(line | {name: means[name] for name in applies if applies[name]})


def assert_replays(training, job, method, teacher, adapter=None, rename=dict):
    """`training` is what the job computed. Returns what the plain loop logged."""
    by_step = [list(lines) for _, lines in groupby(rollouts_of(job), key=lambda line: line["step"])]
    steps, replay = [lines for lines in by_step for _ in range(method.iterations)], Replay(method)

    def loss(lines, *predictors):
        return replay(lines, *(each.args[1] for each in predictors))  # each is bound to a folder and a model

    expected = oracles.plain_steps(oracles.Loss("prompts", "", loss), steps, job.model, adapter, teacher)
    for number, (ours, wanted) in enumerate(zip(training.steps, expected, strict=True), 1):
        assert [ours.loss, ours.grad_norm] == pytest.approx([wanted.loss, wanted.grad_norm], rel=1e-4, abs=1e-5)
        gradients = rename({name: torch.from_numpy(values) for name, values in ours.gradients.items()})
        assert_same_tensors(gradients, wanted.gradients, 3e-4, f"gradient in step {number}")
    for line, wanted in zip(job.lines(), replay.lines, strict=True):
        assert {name: line[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    return replay.lines
