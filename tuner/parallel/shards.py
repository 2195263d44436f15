"""Giving the sharded meta model its memory."""

import torch

from tuner.core.params import Shard, local
from tuner.core.stage import Stages


def allocate(stages: Stages) -> None:
    """Memory for this rank's shards, recorded in `stages.shards`. Any padding is zeroed."""
    device = stages.mesh.device
    for stage in stages:
        buffers = dict(stage.named_buffers())  # a recipe's own, which have their values already
        stage.to_empty(device="cpu" if stages.offloaded else device)
        for name, buffer in buffers.items():
            module, _, attribute = name.rpartition(".")
            setattr(stage.get_submodule(module), attribute, buffer.to(device))
    stages.tie_weights()
    stages.shards = [
        Shard(stages.specs[stages.spec_name(name)], parameter, stages.placement(name))
        for name, parameter in stages.named_parameters()
    ]
    with torch.no_grad():
        for shard in stages.shards:
            if local(shard.parameter).shape != shard.sizes:
                local(shard.parameter).zero_()
