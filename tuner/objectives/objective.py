"""What the engine asks of a loss."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.head import Head


class Objective(Protocol):
    """The loss that an `Engine` trains on: any object with these two methods.

    A step's loss is the sum of `loss_sum` over the micro-batches of all ranks, divided once by the sum of `count`.
    """

    def count(self, batch: Batch) -> int:
        """What this micro-batch adds to the divisor, such as `batch.target_count`. It is called first in a step."""
        ...

    def loss_sum(self, head: Head, batch: Batch) -> Tensor | tuple[Tensor, Mapping[str, Tensor]]:
        """This micro-batch's loss, as a sum and never a mean. It is not called for a micro-batch without targets.

        Args:
            head: The model's predictions for the batch's targets.
            batch: The micro-batch.

        Returns:
            A scalar, or a scalar and a dict of named sums. Those are divided by the same count, and logged.
        """
        ...
