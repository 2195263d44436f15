"""Agreement among all of a job's processes, on the host. With no process group, there is one rank."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from tuner.errors import Finished, RunError, UserError

T = TypeVar("T")
_SHARED_ENDINGS = (UserError, RunError, Finished)


def rank() -> int:
    """This process's number in the job, from 0. Rank 0 logs, and writes all but the checkpoints' tensors."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """The number of processes in the job."""
    return dist.get_world_size() if dist.is_initialized() else 1


def from_all_ranks(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if _answers_for_all():
        return [value] * world_size()
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_rank_zero(work: Callable[[], T]) -> T:
    """Do the work on rank 0 alone; every rank gets its result, or raises its refusal."""
    if _answers_for_all():
        return work()
    outcome: list[Any] = [_attempt(work) if rank() == 0 else None]
    received = list(outcome)
    dist.broadcast_object_list(received, src=0)
    result, ending = (outcome if rank() == 0 else received)[0]
    if ending is not None:
        raise ending
    return result


def on_every_rank(work: Callable[[], T]) -> T:
    """Do local work on each rank; if any rank refuses, all raise the first refusal."""
    result, ending = _attempt(work)
    for first in from_all_ranks(ending):
        if first is not None:
            raise first
    return result


def _answers_for_all() -> bool:
    """Whether this is the job's only rank, or the one that `tune plan` traces in torch's fake group."""
    return world_size() == 1 or dist.get_backend() == "fake"


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except _SHARED_ENDINGS as ending:
        return None, ending
