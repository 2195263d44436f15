"""What a step's gradients need after the last backward pass: the sums that FSDP does not make, and their norm."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tuner.core import ranks
from tuner.core.hardware import hardware
from tuner.core.mesh import Axis
from tuner.core.params import Shard, local
from tuner.core.placement import Reduction, Replicate

_SMALL = 2**16  # smaller tensors travel together
_BUCKET = 2**24  # values that are copied to be summed at a time


def complete_gradients(shards: Sequence[Shard], device: torch.device) -> None:
    """After this, the shards' gradients are this rank's part of one process's, and replicas' are equal to the bit."""
    by_axis: dict[str, list[tuple[Shard, Replicate]]] = {}
    for shard in shards:
        for axis_name, entry in shard.placement.entries.items():
            pending = by_axis.setdefault(axis_name, [])  # so that the axes keep the order of their declaration
            if isinstance(entry, Replicate) and entry.axis.size > 1:
                pending.append((shard, entry))
    for pending in filter(None, by_axis.values()):
        axis = pending[0][1].axis
        for gradient in local_gradients(shard for shard, entry in pending if entry.reduction is Reduction.MEAN):
            gradient.div_(axis.size)
        _sum(local_gradients(shard for shard, _ in pending), axis, device)


def partial_norms(shards: Iterable[Shard]) -> list[Tensor]:
    """The norms of the gradients that this rank answers for, so that each value is counted on one rank."""
    owned = [gradient for gradient in local_gradients(s for s in shards if s.owner) if gradient.numel()]
    if owned and hardware().is_cuda(owned[0]):
        return [torch.stack(torch._foreach_norm(owned, 2, torch.float32))]
    # By rows: on CPU, a norm over millions of values at once is off in the fourth digit.
    return [torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32).flatten() for gradient in owned]


def total_norm(norms: list[Tensor]) -> float:
    """The norm of the whole model's gradient, from every rank's partial norms."""
    squares = torch.cat(norms).double().square().sum().item() if norms else 0.0
    return math.sqrt(sum(ranks.from_all_ranks(squares)))


def local_gradients(shards: Iterable[Shard]) -> list[Tensor]:
    return [local(shard.parameter.grad) for shard in shards if shard.parameter.grad is not None]


def _sum(tensors: list[Tensor], axis: Axis, device: torch.device) -> None:
    """Each value crosses the axis once, and is rounded once: in place where it can be, or else in an fp32 bucket."""
    in_place: list[Tensor] = []
    copied: list[Tensor] = []
    for tensor in tensors:
        rounds_once = tensor.dtype == torch.float32 or axis.size == 2
        if rounds_once and tensor.numel() >= _SMALL and tensor.is_contiguous() and tensor.device == device:
            in_place.append(tensor)
        elif tensor.numel():
            copied.append(tensor)
    for work in [dist.all_reduce(tensor, group=axis.group, async_op=True) for tensor in in_place]:
        work.wait()
    for pieces in _buckets(copied):
        _sum_bucket(pieces, axis, device)


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Views of the tensors, in groups of at most `_BUCKET` values."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        for piece in tensor.view(-1).split(_BUCKET) if tensor.is_contiguous() else [tensor]:
            if bucket and size + piece.numel() > _BUCKET:
                yield bucket
                bucket, size = [], 0
            bucket.append(piece)
            size += piece.numel()
    if bucket:
        yield bucket


def _sum_bucket(pieces: list[Tensor], axis: Axis, device: torch.device) -> None:
    """On the device, also for offloaded gradients, since its links are the fast ones."""
    sizes = [piece.numel() for piece in pieces]
    with hardware().communicating():
        flat = torch.empty(sum(sizes), dtype=torch.float32, device=device)
    places = [place.view(piece.shape) for place, piece in zip(flat.split(sizes), pieces, strict=True)]
    for place, piece in zip(places, pieces, strict=True):
        place.copy_(piece)
    dist.all_reduce(flat, group=axis.group)
    for place, piece in zip(places, pieces, strict=True):
        piece.copy_(place)
