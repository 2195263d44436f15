"""The log-probabilities of rows' answers under the model as it is, known to every rank."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tuner.core import ranks
from tuner.core.batch import Batch
from tuner.core.head import Head
from tuner.core.stage import Stages
from tuner.objectives.dpo import sequence_log_probs
from tuner.training.forward_pass import forward_only, is_reporting_rank, with_dummy_batches


def score_rows(stages: Stages, batches: Sequence[Batch]) -> tuple[np.ndarray, np.ndarray]:
    """The ids of all ranks' rows in rising order, and their log-probabilities, [rows, sequences in a row].

    Call it on every rank, within `inference`.
    """
    scored = forward_only(stages, with_dummy_batches(batches, stages), _by_row)
    own = [(ids, sums.cpu().numpy()) for ids, sums in filter(None, scored) if is_reporting_rank(stages)]
    parts = [part for report in ranks.from_all_ranks(own) for part in report]
    ids, values = (np.concatenate(each) for each in zip(*parts, strict=True))
    order = ids.argsort(kind="stable")
    return ids[order], values[order]


def _by_row(head: Head, batch: Batch) -> tuple[tuple[int, ...], Tensor]:
    return batch.row_ids, sequence_log_probs(head).view(len(batch.row_ids), -1)
