"""Sharing work out among a model's replicas.

A replica is the TP and pipeline ranks that hold one whole model between them. Once FSDP's weights are gathered, every
data- and context-parallel rank belongs to a replica of its own, and needs no collective with another. Only under expert
parallelism do replicas compute for each other, so each pass of their work begins with `announce_pass`.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tuner.core import ranks
from tuner.core.mesh import Mesh
from tuner.core.stage import Stages
from tuner.parallel.expert_parallel import serving_experts

T = TypeVar("T")
R = TypeVar("R")


def replica_count(mesh: Mesh) -> int:
    return mesh.dp_replicate.size * mesh.fsdp.size


def deal_rows(rows: Sequence[int], replicas: int) -> list[int]:
    """A replica for each item. All get as many as possible alike, and items of one row stay together where they can."""
    by_row: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        by_row.setdefault(row, []).append(index)
    groups = list(by_row.values())
    order = [index for replica in range(replicas) for group in groups[replica::replicas] for index in group]
    owners = [0] * len(rows)
    for place, index in enumerate(order):
        owners[index] = place * replicas // len(rows)
    return owners


def share_among_replicas(
    stages: Stages, items: Sequence[T], work: Callable[[Sequence[T]], list[R]], owners: Sequence[int] | None = None
) -> list[R]:
    """Each replica works on the items that `owners` gives it, or else on its turns. Every rank gets all the results."""
    mesh = stages.mesh
    replica = mesh.dp_replicate.rank * mesh.fsdp.size + mesh.fsdp.rank
    owners = owners or [index % replica_count(mesh) for index in range(len(items))]
    own = [item for item, owner in zip(items, owners, strict=True) if owner == replica]

    def own_results() -> list[R]:
        with serving_experts(stages):
            return work(own) if own else []

    results = ranks.on_every_rank(own_results)
    is_reporting = mesh.tp.rank == 0 and mesh.pp.rank == 0
    shares = filter(None, ranks.from_all_ranks((replica, results) if is_reporting else None))
    by_replica = {number: iter(share) for number, share in shares}
    return [next(by_replica[owner]) for owner in owners]
