"""Tensor parallelism. Parameters become DTensors; modules compute on their local shards, with explicit collectives.

A width that the degree does not divide is padded with zeros at its end. Those get no gradient, so they stay zero.
"""

from collections.abc import Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from tuner.core.mesh import Mesh
from tuner.core.ops.linear import Splittable
from tuner.core.stage import Stages
from tuner.errors import UserError
from tuner.parallel.tp_plan import matches


def apply_tensor_parallel(stages: Stages, mesh: Mesh, plan: Mapping[str, str]) -> None:
    """Shard the modules that the plan names, as `check_tp_plan` returned it."""
    stages.record("apply_tensor_parallel", before="apply_fsdp")
    if mesh.tp.size == 1:
        return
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
    sharded_blocks = {name.rsplit(".", 2)[0] for name in stages.tp_axes}
    for name, module in stages.named_modules():
        if getattr(module, "acts_on_tp_share", False) and name.rpartition(".")[0] in sharded_blocks:
            stages.tp_partial |= {key for key, _ in module.named_parameters(name)}
    stages.tie_weights()
    if mesh.layout.sequence_parallel:  # each rank sees other tokens wherever it is not inside a sharded block
        stages.tp_partial |= {name for name, _ in stages.named_parameters()}
    stages.tp_partial -= stages.tp_axes.keys()


def _shard(stages: Stages, name: str, module: Splittable, mesh: Mesh) -> None:
    assert mesh.device_mesh is not None
    module.split_over(mesh.tp, mesh.layout.sequence_parallel)
    units_here = -(-module.units // mesh.tp.size)
    for key, parameter in list(module.named_parameters()):
        axis = module.axes.get(key)
        if axis is None:
            if module.style == "colwise" or key.startswith("adapter."):  # it acts on this rank's share alone
                stages.tp_partial.add(f"{name}.{key}")
            continue
        shape = list(parameter.shape)
        shape[axis] = shape[axis] // module.units * units_here
        part = torch.empty(shape, dtype=parameter.dtype, device="meta")
        sharded = DTensor.from_local(part, mesh.device_mesh["tp"], [Shard(axis)])
        owner, _, attribute = key.rpartition(".")
        setattr(module.get_submodule(owner), attribute, nn.Parameter(sharded, parameter.requires_grad))
        stages.tp_axes[f"{name}.{key}"] = axis
