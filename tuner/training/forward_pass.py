"""The forward-only pass that validation, DPO's reference and a teacher share, on any layout."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from tuner.core import ranks
from tuner.core.batch import Batch
from tuner.core.head import Head, Score
from tuner.core.model_inputs import PassContext
from tuner.core.module_mode import eval_mode
from tuner.core.stage import Stages
from tuner.parallel.executors import executor_for
from tuner.parallel.fsdp import release_weights

T = TypeVar("T")


@torch.no_grad()
def forward_only(
    stages: Stages,
    batches: Sequence[Batch],
    read: Callable[[Head, Batch], T],
    prepare: Callable[[Sequence[Batch]], Sequence[Batch]] = list,
) -> list[T | None]:
    """What `read` makes of each batch: None for a batch without targets, and on ranks without the last stage.

    Call it on every rank, with `with_dummy_batches`' result. `prepare` may add to the batches just before they run.
    """
    results: list[T | None] = []

    def score(batch: Batch, head: Head) -> Tensor:
        results.append(read(head, batch) if batch.target_count else None)
        return torch.zeros((), device=stages.mesh.device)

    def scores_for(together: Sequence[Batch]) -> list[Score]:
        return [partial(score, batch) for batch in prepare(together)]

    executor_for(stages).run(batches, PassContext(), scores_for)
    return results if stages[-1].is_last else [None] * len(batches)


def with_dummy_batches(batches: Sequence[Batch], stages: Stages, busiest: int | None = None) -> list[Batch]:
    """Empty micro-batches keep this rank in every collective that the rank with the most makes.

    `busiest` is that rank's number of micro-batches. Without it, the ranks tell each other.
    """
    if busiest is None:
        busiest = max(ranks.from_all_ranks(len(batches)))
    missing = executor_for(stages).micro_batch_count(busiest) - len(batches)
    return [*batches, *(Batch.from_rows([]) for _ in range(missing))]


def is_reporting_rank(stages: Stages) -> bool:
    """The ranks of a TP, CP or pipeline group have the same rows, so only one of each group reports its results."""
    return stages[-1].is_last and stages.mesh.tp.rank == 0 and stages.mesh.cp.rank == 0


@contextmanager
def inference(stages: Stages) -> Iterator[None]:
    """Without dropout and without gradients. FSDP's gathered weights are freed at the end."""
    with eval_mode(*stages), torch.no_grad():
        yield
    release_weights(stages)
