"""KTO's baseline: how far the model has moved from the reference, estimated once for a whole step.

It takes a forward pass over the step's mismatched rows before the step's own passes, so that every micro-batch of every
rank has the same value.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tuner.core.stage import Stages
from tuner.data.mismatched_rows import MismatchedRows
from tuner.data.sampler import Sampler
from tuner.data.splits import Split
from tuner.objectives.kto import BASELINE, DESIRABLE_SHARE
from tuner.training.forward_pass import inference
from tuner.training.row_scores import score_rows


def add_kto_baseline(
    sampler: Sampler, stages: Stages, reference_of: Callable[[Split, MismatchedRows], np.ndarray]
) -> None:
    """From now on, the sampler's steps are collective. `reference_of` gives the log-probabilities, [rows, 1]."""

    def baseline(split: Split, rows: Sequence[int]) -> float:
        mismatched = MismatchedRows(split, rows, sampler.data.max_length)
        reference = reference_of(split, mismatched)
        with inference(stages):
            _, log_probs = score_rows(stages, mismatched.deal(sampler.batcher, range(len(rows))))
        return float((log_probs - reference).mean().clip(min=0))  # NaN stays, and the step is then skipped

    def desirable_share(split: Split, rows: Sequence[int]) -> float:
        """Of the rows that the metrics are means over: a step, or all of a held-out split."""
        return float((split.labels[list(rows)] if split is sampler.data.splits["train"] else split.labels).mean())

    sampler.step_values |= {BASELINE: baseline, DESIRABLE_SHARE: desirable_share}


def add_planned_baseline(sampler: Sampler) -> None:
    """A plan has no weights to score with."""
    sampler.step_values |= {BASELINE: lambda split, rows: 0.0, DESIRABLE_SHARE: lambda split, rows: 0.5}
