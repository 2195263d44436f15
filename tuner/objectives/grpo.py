"""The losses of reinforcement learning: GRPO and its variants, and on-policy distillation."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tuner.config.grpo_checks import require_grpo, teacher_share
from tuner.config.schema import Config
from tuner.core.batch import Batch
from tuner.core.head import Head
from tuner.core.ops.truncation import kept_tokens
from tuner.errors import UserError
from tuner.objectives.distillation import TeacherLogits

# The columns of a batch of rollouts. Each has a value for every target.
ADVANTAGE = "advantage"
WEIGHT = "weight"  # in the step's loss, which the engine then divides by the number of targets
TARGET_SHARE = "target_share"  # of the step's completion tokens: those with no advantage may have been left out
SAMPLER_LOG_PROB = "sampler_log_prob"
REFERENCE_LOG_PROB = "reference_log_prob"  # with `grpo.beta`; it is not truncated
OLD_LOG_PROB = "old_log_prob"  # from the second of `grpo.iterations` on: as the first one computed it
NEW_LOG_PROB = "new_log_prob"  # in the first of several iterations: for the loss to fill in

_HIGHEST_CORRECTION = 3.0  # of the sampler's rounding, for one token
_CISPO_HIGHEST_RATIO = 5.0
_METRICS = ("kl", "kd_loss", "clip_ratio")


class GRPOLoss:
    """The loss that `grpo.loss` names, with `grpo.beta` of KL from the reference and `kd_ratio` of KL from a teacher.

    A token's probability is that of the distribution which it was drawn from: at `grpo.temperature`, and among the
    tokens that `grpo.top_k` and `grpo.top_p` keep. The loss logs `kl`, `kd_loss` and `clip_ratio`, where they apply.

    Args:
        cfg: The config, for the `grpo` section and `kd_ratio`.
        teacher: For on-policy distillation, from `load_teacher`. Give the `Engine` the same one.
    """

    def __init__(self, cfg: Config, teacher: TeacherLogits | None = None) -> None:
        self.settings = grpo = require_grpo(cfg)
        if cfg.teacher and teacher is None:
            raise UserError(f"{cfg.describe('teacher.path')}, but the recipe gives tuner.GRPOLoss no teacher.")
        self.teacher = teacher
        self.kd_ratio = teacher_share(cfg)
        logged = {"kl": grpo.beta, "kd_loss": teacher, "clip_ratio": grpo.iterations > 1 and grpo.rewards}
        self._logged = [name for name, applies in logged.items() if applies]

    def count(self, batch: Batch) -> int:
        return batch.target_count

    def loss_sum(self, head: Head, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        if ADVANTAGE not in batch.columns:
            raise UserError("The recipe uses tuner.GRPOLoss, but its batches do not come from tuner.Rollouts.")
        columns = {name: head.column(name) for name in batch.columns}

        def scores(logits: Tensor, index: Tensor) -> Tensor:
            found = self._scores(logits, head.tokens[index], batch, index)
            if NEW_LOG_PROB in columns:
                batch.columns[NEW_LOG_PROB][index.cpu()] = found[:, 0].detach().cpu()
            return found

        def terms(logits: Tensor, index: Tensor) -> Tensor:
            return self._terms(scores(logits, index), {name: column[index] for name, column in columns.items()})

        if self.settings.loss == "gspo" and OLD_LOG_PROB in columns:
            # A token's gradient depends on its whole sequence, so the logits are made again in the backward pass.
            scored = head.map_logits(scores)
            ratio = _sequence_ratios(head, batch, scored[:, 0] - columns[OLD_LOG_PROB])
            loss, *sums = self._terms(scored, columns, ratio).sum(0)
        else:
            loss, (_, *sums) = head.mapped_sum(terms, [1.0, 0.0, 0.0, 0.0])
        named = dict(zip(_METRICS, sums, strict=True))
        return loss, {name: named[name] for name in self._logged}

    def _scores(self, logits: Tensor, tokens: Tensor, batch: Batch, index: Tensor) -> Tensor:
        """[n, 3]: each target's log-probability as sampled, the same untruncated, and the KL from the teacher."""
        grpo = self.settings
        logits = tempered(logits, grpo.temperature)
        log_prob = untruncated = log_probs_of(logits, tokens)
        if (kept := kept_tokens(logits.detach(), grpo.top_k, grpo.top_p)) is not None:
            kept.scatter_(1, tokens[:, None], True)  # the drawn one stays, whatever has changed since
            log_prob = log_probs_of(logits.where(kept, -torch.inf), tokens)
        divergence = torch.zeros_like(log_prob)
        if self.teacher:
            ours = self.teacher.shared(logits).log_softmax(-1)
            theirs = tempered(self.teacher.logits(batch, index), grpo.temperature).log_softmax(-1)
            divergence = (ours.exp() * (ours - theirs)).sum(-1)
        return torch.stack([log_prob, untruncated, divergence], dim=1)

    def _terms(self, scores: Tensor, columns: Mapping[str, Tensor], sequence_ratio: Tensor | None = None) -> Tensor:
        """[n, 4]: each target's part of the loss, and then of each metric."""
        grpo, advantage = self.settings, columns[ADVANTAGE]
        log_prob, untruncated, divergence = scores.unbind(1)
        old = columns.get(OLD_LOG_PROB, log_prob.detach())
        token_ratio = (log_prob - old).exp()
        ratio = token_ratio if sequence_ratio is None else sequence_ratio
        if grpo.loss == "cispo":
            limited = ratio.detach().clamp(max=grpo.clip_high or _CISPO_HIGHEST_RATIO)
            gain, clipped = limited * advantage * log_prob, (limited < ratio) & (advantage > 0)
        else:
            limited = ratio.clamp(1 - grpo.clip, 1 + (grpo.clip_high or grpo.clip))
            clipped = limited * advantage < ratio * advantage
            gain = torch.where(clipped, limited, ratio) * advantage
        # The sampler has the same weights, but other kernels. Importance sampling makes up for their rounding.
        correction = (old - columns[SAMPLER_LOG_PROB]).clamp(max=math.log(_HIGHEST_CORRECTION)).exp()
        kl = torch.zeros_like(log_prob)
        if grpo.beta:
            gap = columns[REFERENCE_LOG_PROB] - untruncated
            kl = token_ratio * (gap.expm1() - gap)  # with the ratio, its gradient is unbiased too
        loss = -(1 - self.kd_ratio) * correction * gain + self.kd_ratio * divergence + grpo.beta * kl
        return torch.stack([columns[WEIGHT] * loss, kl, divergence, columns[TARGET_SHARE] * clipped], dim=1)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def log_probs_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """[n], from logits [n, vocabulary] and a token for each row."""
    return -torch.nn.functional.cross_entropy(logits, tokens, reduction="none")


def _sequence_ratios(head: Head, batch: Batch, log_ratios: Tensor) -> Tensor:
    """For each target, the geometric mean of its sequence's ratios."""
    means = head.sequence_sums(log_ratios) / head.sequence_sums(torch.ones_like(log_ratios))
    return means.exp()[batch.target_sequences.to(means.device)]
