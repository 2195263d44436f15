"""What the engine asks of a loss."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.head import Head


class Objective(Protocol):
    """A step's loss is the sum of `loss_sum` over all its micro-batches, divided once by the sum of `count`."""

    def count(self, batch: Batch) -> int:
        """What this micro-batch adds to the divisor. It is asked before any forward pass."""
        ...

    def loss_sum(self, head: Head, batch: Batch) -> Tensor | tuple[Tensor, Mapping[str, Tensor]]:
        """A sum, never a mean. Named sums may come with it: they are divided by the same count, and logged."""
        ...
