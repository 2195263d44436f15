"""What a step's gradients need after the last backward pass: the sums that FSDP does not make, and their norm."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from tuner.core import ranks
from tuner.core.mesh import Axis
from tuner.core.params import Shard, local
from tuner.core.stage import Stages

_SMALL = 2**16  # smaller tensors travel together


def complete_gradients(stages: Stages, shards: Sequence[Shard]) -> None:
    """After this, the shards' gradients are this rank's part of one process's, and replicas' are equal to the bit."""
    mesh = stages.mesh
    if not isinstance(stages[0], FSDPModule):
        _sum(local_gradients(shards), mesh.dp_replicate)
    if mesh.tp.size > 1:
        sharded = {stages.spec_name(name) for name in stages.tp_axes}
        partial = {stages.spec_name(name) for name in stages.tp_partial}
        replicated = [shard for shard in shards if shard.spec.name not in sharded]
        # Where each rank has the whole gradient, take their mean: CUDA kernels may differ in the last bits.
        for gradient in local_gradients(shard for shard in replicated if shard.spec.name not in partial):
            gradient.div_(mesh.tp.size)
        _sum(local_gradients(replicated), mesh.tp)
    _sum(local_gradients(shard for shard in shards if shard.spec.tied_names), mesh.pipeline_ends)


def partial_norms(shards: Iterable[Shard]) -> list[Tensor]:
    """The norms of the gradients that this rank answers for, so that each value is counted on one rank."""
    owned = [gradient for gradient in local_gradients(s for s in shards if s.owner) if gradient.numel()]
    if owned and owned[0].is_cuda:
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
    if axis.size == 1:
        return
    small = [tensor for tensor in tensors if tensor.numel() < _SMALL or not tensor.is_contiguous()]
    large = [tensor for tensor in tensors if tensor.numel() >= _SMALL and tensor.is_contiguous()]
    flat = [torch.cat([tensor.flatten().float() for tensor in small])] if small else []
    for work in [dist.all_reduce(tensor, group=axis.group, async_op=True) for tensor in large + flat]:
        work.wait()
    for joined in flat:
        for tensor, total in zip(small, joined.split([tensor.numel() for tensor in small]), strict=True):
            tensor.copy_(total.view_as(tensor))
