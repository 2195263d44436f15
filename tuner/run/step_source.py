"""Where a run's steps come from. `Sampler` is the source for a fixed corpus."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from tuner.core.batch import Batch
from tuner.data import Data
from tuner.data.batcher import Batcher


class StepSource(Protocol):
    """All that a run asks of its data. Steps count from 1. Only `micro_batches` and `held_out` differ between ranks."""

    data: Data  # the tokenizer, the fingerprints, and which held-out splits there are
    batcher: Batcher  # told when rows must not share a prefix
    total_steps: int  # read again after `resume`

    def micro_batches(self, step: int) -> Sequence[Batch]:
        """This rank's share of a step. It may be collective, since every rank asks at the same point.

        The run asks for the steps in order. If its last ones were skipped, it asks again for the one before those.
        """

    def held_out(self, name: str) -> Iterator[Sequence[Batch]]:
        """The whole of "val" or "test", as this rank's micro-batches. Every rank gets the same number of lists."""

    def epoch(self, step: int) -> int:
        """From 1. It is also asked about the step after the last."""

    def describe_rows(self, step: int) -> str:
        """Where a step's rows come from, for a message."""

    def estimate_tokens(self) -> int:
        """Of the whole run, roughly: it decides whether compiling pays."""

    def position(self, step: int) -> dict[str, Any]:
        """What a checkpoint needs to continue after that step, as JSON can hold it."""

    def resume(self, step: int, position: Mapping[str, Any]) -> None:
        """Continue after `step`, from what `position` returned for it."""
