"""Giving the sharded meta model its memory."""

from typing import Any

import torch

from tuner.core.params import Shard, local
from tuner.core.stage import Stages


def allocate(stages: Stages) -> None:
    """Memory for this rank's shards, recorded in `stages.shards`. Any padding is zeroed."""
    device = stages.mesh.device
    stored: dict[str, Any] = {}
    for stage in stages:
        # Stored buffers are loaded like parameters. The others have their values already.
        stored |= (empty := {name: torch.zeros_like(b, device=device) for name, b in stage.stored_buffers().items()})
        buffers = dict(stage.named_buffers()) | empty
        stage.to_empty(device="cpu" if stages.offloaded else device)
        for name, buffer in buffers.items():
            module, _, attribute = name.rpartition(".")
            setattr(stage.get_submodule(module), attribute, buffer.to(device))
    if stages.offloaded:  # FSDP brings to the device only what it shards
        for parameter in stages.frozen_vision_parameters():
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.empty_like(parameter, device=device), False))
    stages.tie_weights()
    stages.shards = [
        Shard(stages.specs[stages.spec_name(name)], parameter, stages.placement(name))
        for name, parameter in [*stages.named_parameters(), *stored.items()]
    ]
    with torch.no_grad():
        for shard in stages.shards:
            if local(shard.parameter).shape != shard.sizes:
                local(shard.parameter).zero_()
