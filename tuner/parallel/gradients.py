"""What a step's gradients need after the last backward pass: the sums that FSDP does not make, and their norm."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tuner.core import ranks
from tuner.core.hardware import hardware
from tuner.core.mesh import Axis
from tuner.core.params import Shard, local
from tuner.core.placement import Reduction, Replicate

_SMALL = 2**16  # smaller tensors travel together


def complete_gradients(shards: Sequence[Shard]) -> None:
    """After this, the shards' gradients are this rank's part of one process's, and replicas' are equal to the bit."""
    by_axis: dict[str, list[tuple[Shard, Replicate]]] = {}
    for shard in shards:
        for axis_name, entry in shard.placement.entries.items():
            pending = by_axis.setdefault(axis_name, [])  # so that the axes keep the order of their declaration
            if isinstance(entry, Replicate) and entry.axis.size > 1 and entry.reduction is not Reduction.NONE:
                pending.append((shard, entry))
    for pending in filter(None, by_axis.values()):
        axis = pending[0][1].axis
        for gradient in local_gradients(shard for shard, entry in pending if entry.reduction is Reduction.MEAN):
            gradient.div_(axis.size)
        _sum(local_gradients(shard for shard, _ in pending), axis)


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


def _sum(tensors: list[Tensor], axis: Axis) -> None:
    small = [tensor for tensor in tensors if tensor.numel() < _SMALL or not tensor.is_contiguous()]
    large = [tensor for tensor in tensors if tensor.numel() >= _SMALL and tensor.is_contiguous()]
    with hardware().communicating():
        flat = [torch.cat([tensor.flatten().float() for tensor in small])] if small else []
    for work in [dist.all_reduce(tensor, group=axis.group, async_op=True) for tensor in large + flat]:
        work.wait()
    for joined in flat:
        for tensor, total in zip(small, joined.split([tensor.numel() for tensor in small]), strict=True):
            tensor.copy_(total.view_as(tensor))
