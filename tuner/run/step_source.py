"""Where a run's steps come from. `Sampler` is the source for a fixed corpus, and `Rollouts` samples its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from tuner.core.batch import Batch
from tuner.data import Data
from tuner.data.batcher import Batcher
from tuner.errors import RunError
from tuner.run.output.claim import Output
from tuner.training.engine import Engine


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


@runtime_checkable
class RolloutSource(Protocol):
    """What a run also asks of a source whose rows the model itself writes. Every rank makes these calls."""

    def begin(self, output: Output) -> None:
        """The run has its folder, and its checkpoint's weights."""

    def finish_step(self, step: int) -> dict[str, float]:
        """The step has been trained. Returns its metrics, with `tokens` in place of the engine's count."""

    def evaluate(
        self, name: str, step: int, engine: Engine, until_signalled: Callable[[Iterable[Any]], Iterator[Any]]
    ) -> tuple[float, dict[str, float]]:
        """In place of `held_out`: the loss, by which lower is better, and the other metrics."""

    def checkpoint_files(self, step: int) -> dict[str, bytes]:
        """What `begin` needs to continue after that step, beside `position`."""

    def check_outcome(self) -> None:
        """Raises RunError if the run has learnt nothing."""


class StepUnavailable(RunError):
    """The source cannot make a step, though the weights are sound. Every rank raises it, so the run can still save."""
