"""Giving the sharded meta model its memory, and finding which box of each parameter a rank holds."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tuner.core.params import Shard, local
from tuner.core.stage import Stage, Stages


def allocate(stages: Stages) -> None:
    """Zeroed memory for this rank's shards, recorded in `stages.shards`."""
    device = stages.mesh.device
    for stage in stages:
        buffers = dict(stage.named_buffers())  # a recipe's own, which have their values already
        stage.to_empty(device="cpu" if stages.offloaded else device)
        for name, buffer in buffers.items():
            module, _, attribute = name.rpartition(".")
            setattr(stage.get_submodule(module), attribute, buffer.to(device))
    stages.tie_weights()
    stages.shards = [_shard(stages, stage, *named) for stage in stages for named in stage.named_parameters()]
    with torch.no_grad():
        for shard in stages.shards:
            if local(shard.parameter).shape != shard.sizes:
                local(shard.parameter).zero_()


def _shard(stages: Stages, stage: Stage, name: str, parameter: nn.Parameter) -> Shard:
    mesh, spec = stages.mesh, stages.specs[stages.spec_name(name)]
    offsets, extents = [0] * parameter.ndim, list(parameter.shape)
    if (axis := stages.tp_axes.get(name)) is not None:
        extents[axis] //= mesh.tp.size
        offsets[axis] = mesh.tp.rank * extents[axis]
    if isinstance(stage, FSDPModule):  # it cuts the TP shard's rows as torch.chunk does
        offsets[0] += min(mesh.fsdp.rank * -(-extents[0] // mesh.fsdp.size), extents[0])
    offsets = [min(offset, true) for offset, true in zip(offsets, spec.shape, strict=True)]
    held = local(parameter.detach()).shape
    sizes = [min(size, true - offset) for size, true, offset in zip(held, spec.shape, offsets, strict=True)]
    owner = name == spec.name and mesh.dp_replicate.rank == 0 and (axis is not None or mesh.tp.rank == 0)
    return Shard(spec, parameter, tuple(offsets), tuple(sizes), owner)
