"""Sharing out each layer's experts among ranks.

TP ranks each take a run of whole experts. What `expert_parallel_dim` asks for beyond that comes from the FSDP ranks,
which divide each run further and exchange tokens. A run that is too short is padded with experts that no token chooses.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from tuner.core.mesh import Axis, Mesh
from tuner.core.ops.stacked_experts import StackedExperts
from tuner.core.placement import Split
from tuner.core.stage import Stages
from tuner.errors import UserError


def experts_of(stages: Stages) -> dict[str, StackedExperts]:
    """This rank's, in the order of their layers."""
    return {name: module for name, module in stages.named_modules() if isinstance(module, StackedExperts)}


def apply_expert_parallel(stages: Stages, mesh: Mesh) -> None:
    """Divide the experts that TP has left to this rank among the ranks that exchange tokens."""
    if mesh.ep.size == 1:
        return
    for name, experts in experts_of(stages).items():
        experts.exchange_over(mesh.ep)
        split_experts(stages, name, experts, "ep", mesh.ep)


def split_experts(stages: Stages, name: str, experts: nn.Module, axis_name: str, axis: Axis) -> None:
    """The parts are plain tensors: the placements know where they lie, and FSDP can shard them over any ranks."""
    split = Split(axis, dim=0)
    for key, parameter in list(experts.named_parameters()):
        stages.place(f"{name}.{key}", axis_name, split)
        shape = split.chunk_length(len(parameter)), *parameter.shape[1:]
        part = nn.Parameter(torch.empty(shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)
        owner, _, attribute = key.rpartition(".")
        setattr(experts.get_submodule(owner), attribute, part)


@contextmanager
def serving_experts(stages: Stages) -> Iterator[None]:
    """Around forward passes whose number differs among the ranks, each of which begins with `announce_pass`.

    A rank that has finished goes on computing its experts for the others, until they have finished too.
    """
    try:
        yield
    except UserError:  # it is reported once all ranks have finished
        _serve(stages)
        raise
    _serve(stages)


def announce_pass(mesh: Mesh, *, has_one: bool = True) -> bool:
    """Whether any of the ranks that exchange tokens is about to make a pass."""
    if mesh.ep.size == 1:
        return has_one
    passes = torch.tensor(int(has_one), device=mesh.device)
    dist.all_reduce(passes, group=mesh.ep.group)
    return has_one or bool(passes)


def _serve(stages: Stages) -> None:
    while announce_pass(stages.mesh, has_one=False):
        for experts in experts_of(stages).values():
            experts.serve(stages.compute_dtype, stages.mesh.device)
