"""Tensor parallelism. Parameters become DTensors; modules compute on their local shards, with explicit collectives.

A width that the degree does not divide is padded with zeros at its end. Those get no gradient, so they stay zero.
"""

from collections.abc import Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from tuner.core.mesh import Mesh
from tuner.core.ops.linear import Splittable
from tuner.core.placement import Reduction, Replicate, Split
from tuner.core.stage import Stages
from tuner.errors import UserError
from tuner.parallel.expert_parallel import apply_expert_parallel, split_experts
from tuner.parallel.tp_plan import matches


def apply_tensor_parallel(stages: Stages, mesh: Mesh, plan: Mapping[str, str]) -> None:
    """Shard the modules that the plan names, and divide any experts among the ranks. Call it before `apply_fsdp`.

    Args:
        stages: From `split_pipeline`.
        mesh: From `open_mesh`.
        plan: From `check_tp_plan`.

    Raises:
        UserError: It is called twice, or after `apply_fsdp`.
    """
    stages.record("apply_tensor_parallel", before="apply_fsdp")
    if mesh.tp.size > 1:
        _apply_plan(stages, mesh, plan)
    apply_expert_parallel(stages, mesh)


def _apply_plan(stages: Stages, mesh: Mesh, plan: Mapping[str, str]) -> None:
    if mesh.layout.sequence_parallel:  # each rank sees other tokens wherever it is not inside a sharded block
        for name, _ in stages.named_parameters():
            _place_partial(stages, name)
    sharded_blocks = set()
    for name, module in stages.named_modules():
        style = next((style for pattern, style in plan.items() if matches(name, pattern)), "replicate")
        if style == "replicate":
            continue
        if not isinstance(module, Splittable) or module.style != style:
            raise UserError(
                f"The TP plan makes {name} {style}, but the recipe has put a {type(module).__name__} there.\n"
                "Change that module through a subclass or a hook, or leave its block out of tensor_parallel_plan."
            )
        _shard(stages, name, module, mesh)
        if style != "experts":
            sharded_blocks.add(name.rpartition(".")[0])
    for name, module in stages.named_modules():
        if getattr(module, "acts_on_tp_share", False) and sharded_blocks & {name, name.rpartition(".")[0]}:
            for key, _ in module.named_parameters(name, recurse=False):
                _place_partial(stages, key)
    stages.tie_weights()


def _shard(stages: Stages, name: str, module: Splittable, mesh: Mesh) -> None:
    assert mesh.device_mesh is not None
    module.split_over(mesh.tp, mesh.layout.sequence_parallel)
    if module.style == "experts":
        split_experts(stages, name, module, "tp", mesh.tp)
        return
    for key, parameter in list(module.named_parameters()):
        dim = module.split_dims.get(key)
        if dim is None:
            if module.style == "colwise" or key.startswith("adapter."):  # it acts on this rank's share alone
                _place_partial(stages, f"{name}.{key}")
            continue
        split = Split(mesh.tp, dim, module.units)
        stages.place(f"{name}.{key}", "tp", split)
        shape = list(parameter.shape)
        shape[dim] = split.chunk_length(shape[dim])
        part = torch.empty(shape, dtype=parameter.dtype, device="meta")
        sharded = DTensor.from_local(part, mesh.device_mesh["tp"], [Shard(dim)])
        owner, _, attribute = key.rpartition(".")
        setattr(module.get_submodule(owner), attribute, nn.Parameter(sharded, parameter.requires_grad))


def _place_partial(stages: Stages, name: str) -> None:
    """A replicated parameter of whose gradient each TP rank has one term."""
    stages.place(name, "tp", Replicate(stages.mesh.tp, Reduction.SUM))
