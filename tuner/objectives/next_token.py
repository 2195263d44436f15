"""Supervised finetuning's loss."""

from collections.abc import Mapping

from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.head import Head


class NextTokenLoss:
    """Cross-entropy, as a mean over the step's trained tokens. For another loss by token, override `loss_sum`."""

    def count(self, batch: Batch) -> int:
        return batch.target_count

    def loss_sum(self, head: Head, batch: Batch) -> Tensor | tuple[Tensor, Mapping[str, Tensor]]:
        return head.nll_sum()
