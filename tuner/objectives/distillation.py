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
    """`kd_ratio` of KL(teacher || model) and the rest of cross-entropy, as a mean over the step's trained tokens."""

    def __init__(self, teacher: TeacherLogits, cfg: Config) -> None:
        self.teacher = teacher
        self.kd_ratio = DEFAULT_KD_RATIO if cfg.kd_ratio is None else cfg.kd_ratio

    def count(self, batch: Batch) -> int:
        return batch.target_count

    def loss_sum(self, head: Head, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        def losses(logits: Tensor, index: Tensor) -> Tensor:
            ours = logits.log_softmax(-1)
            cross_entropy = -ours.gather(1, head.tokens[index, None])[:, 0]
            if (shared := self.teacher.shared(ours)).shape != ours.shape:
                ours = shared.log_softmax(-1)
            theirs = self.teacher.logits(batch, index).log_softmax(-1)
            return torch.stack([cross_entropy, (theirs.exp() * (theirs - ours)).sum(-1)], dim=1)

        cross_entropy, divergence = head.map_logits(losses).sum(0)
        loss = (1 - self.kd_ratio) * cross_entropy + self.kd_ratio * divergence
        return loss, {"ce_loss": cross_entropy, "kd_loss": divergence}
