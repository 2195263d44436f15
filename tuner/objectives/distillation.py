"""Distillation's loss."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from tuner.config.schema import Config
from tuner.config.schema.objectives import DEFAULT_KD_RATIO
from tuner.core.batch import Batch
from tuner.core.head import Head


class TeacherLogits(Protocol):
    def logits(self, batch: Batch, index: Tensor) -> Tensor: ...

    def shared(self, logits: Tensor) -> Tensor: ...


class DistillationLoss:
    """`kd_ratio` of KL(teacher || model) and the rest of cross-entropy, as a mean over the step's trained tokens.

    It logs the two parts as `kd_loss` and `ce_loss`.

    Args:
        teacher: From `load_teacher`. Give the `Engine` the same one.
        cfg: The config, for `kd_ratio`.
    """

    def __init__(self, teacher: TeacherLogits, cfg: Config) -> None:
        self.teacher = teacher
        self.kd_ratio = DEFAULT_KD_RATIO if cfg.kd_ratio is None else cfg.kd_ratio

    def count(self, batch: Batch) -> int:
        return batch.target_count

    def loss_sum(self, head: Head, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        terms = head.fused(_terms, varying=4)

        def losses(logits: Tensor, index: Tensor) -> Tensor:
            # No argument is a view, whose base would tie a compiled kernel to one number of targets.
            shared, theirs = self.teacher.shared(logits), self.teacher.logits(batch, index).contiguous().detach()
            return terms(logits, None if shared.shape == logits.shape else shared.clone(), theirs, head.tokens[index])

        loss, (cross_entropy, divergence) = head.mapped_sum(losses, [1.0 - self.kd_ratio, float(self.kd_ratio)])
        return loss, {"ce_loss": cross_entropy, "kd_loss": divergence}


def _terms(logits: Tensor, shared_logits: Tensor | None, teacher_logits: Tensor, tokens: Tensor) -> Tensor:
    """Each target's cross-entropy and divergence, [n, 2]. `shared_logits` is None where the teacher has every token."""
    ours = logits.log_softmax(-1)
    cross_entropy = -ours.gather(1, tokens[:, None])[:, 0]
    if shared_logits is not None:
        ours = shared_logits.log_softmax(-1)
    theirs = teacher_logits.log_softmax(-1)
    return torch.stack([cross_entropy, (theirs.exp() * (theirs - ours)).sum(-1)], dim=1)
