"""Steps whose loss or gradient was not finite, and whether they show that the weights are ruined."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tuner.config import Config
from tuner.errors import RunError
from tuner.parallel.gradients import partial_norms, total_norm
from tuner.run.step_source import StepSource
from tuner.training.engine import Engine

log = logging.getLogger("tuner")


@dataclass
class SkippedSteps:
    cfg: Config
    engine: Engine
    source: StepSource
    last_good_checkpoint: Callable[[], Path | None]
    in_a_row: int = 0  # up to the latest step

    @property
    def too_many(self) -> bool:
        return self.in_a_row >= self.cfg.max_skipped_steps

    def note(self, step: int) -> None:
        """Call it after each step."""
        self.in_a_row = self.in_a_row + 1 if self.engine.skipped else 0
        if self.engine.skipped:
            rows = self.source.describe_rows(step)
            log.warning(f"Step {step} was skipped: its loss or gradient is not finite. Its rows: {rows}")

    def refuse_ruined_weights(self, step: int) -> None:
        """The last steps may have been skipped for their rows, or because the one before broke the weights."""
        if not self.in_a_row:
            return
        last_good = step - self.in_a_row
        if not last_good:
            raise self.ruin(step, "no step had a finite loss and gradient")
        engine, micro_batches = self.engine, self.source.micro_batches(last_good)
        if self.cfg.optimizer_in_bwd:  # a backward pass would train
            outcome = engine.evaluate([micro_batches])
        else:
            outcome = engine.forward_backward(micro_batches) + total_norm(partial_norms(engine.stages.shards))
            engine.optimizer.zero_grad()
        if not math.isfinite(outcome):
            raise self.ruin(step, f"the update of step {last_good} broke the weights")

    def ruin(self, step: int, cause: str) -> RunError:
        latest = self.last_good_checkpoint()
        return RunError(
            f"{cause}, so the run ends at step {step} without an export.\n"
            "Look at the rows named above, or lower optimizer.lr"
            + (f"; with resume_from_checkpoint set to {latest}, the run continues from there." if latest else ".")
        )
