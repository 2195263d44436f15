"""Sharing out each layer's experts among ranks.

TP ranks each take a run of whole experts. What `expert_parallel_dim` asks for beyond that comes from the FSDP ranks,
which divide each run further and exchange tokens. A run that is too short is padded with experts that no token chooses.
"""

import torch
from torch import nn

from tuner.core.mesh import Axis
from tuner.core.placement import Split
from tuner.core.stage import Stages


def split_experts(stages: Stages, name: str, experts: nn.Module, axis_name: str, axis: Axis) -> None:
    """The parts are plain tensors: the placements know where they lie, and FSDP can shard them over any ranks."""
    split = Split(axis, dim=0)
    for key, parameter in list(experts.named_parameters()):
        stages.place(f"{name}.{key}", axis_name, split)
        shape = split.chunk_length(len(parameter)), *parameter.shape[1:]
        part = nn.Parameter(torch.empty(shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)
        owner, _, attribute = key.rpartition(".")
        setattr(experts.get_submodule(owner), attribute, part)
