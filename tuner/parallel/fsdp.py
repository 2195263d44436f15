"""Sharded data parallelism (ZeRO 3 and 2) and CPU offload, on FSDP2.

FSDP sees only the ranks that share out the weights. Replicas sum their gradients once a step, in gradients.py: FSDP's
own HSDP would keep an fp32 copy of every gradient shard until then.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from tuner.config.schema import Config
from tuner.core.mesh import Axis, Mesh
from tuner.core.placement import Reduction, Replicate, Split
from tuner.core.stage import Stage, Stages
from tuner.parallel.expert_parallel import experts_of
from tuner.parallel.mixed_precision import bf16_copies


def needs_fsdp(mesh: Mesh, cfg: Config) -> bool:
    """Ranks that hold whole weights on their device do without: FSDP would only copy them."""
    return mesh.fsdp.size > 1 or cfg.fsdp_cpu_offload


def apply_fsdp(stages: Stages, mesh: Mesh, cfg: Config) -> None:
    """Shard each block, then each stage's other weights, over the data- and context-parallel ranks.

    Call it after `apply_tensor_parallel` and before `load_weights`. It does nothing where each rank keeps whole
    weights on its device.

    Args:
        stages: From `split_pipeline`.
        mesh: From `open_mesh`.
        cfg: The config, for `fsdp_reshard_after_forward` and `fsdp_cpu_offload`.

    Raises:
        UserError: It is called twice, or after `load_weights`.
    """
    stages.record("apply_fsdp", before="load_weights")
    if not needs_fsdp(mesh, cfg):
        return
    assert mesh.device_mesh is not None
    stages.offloaded = cfg.fsdp_cpu_offload
    experts = experts_of(stages).values()
    dims = {stack: _dim_of_stack(stack, mesh.expert_fsdp) for module in experts for stack in module.parameters()}
    replicated = stages.fp32_parameters()  # they are tiny, and FSDP would cast them with the rest of their block
    replicated |= stages.frozen_vision_parameters()
    for name, parameter in stages.named_parameters():
        split = Split(mesh.expert_fsdp, dims[parameter]) if parameter in dims else Split(mesh.fsdp, 0)
        stages.place(name, "fsdp", Replicate(mesh.fsdp, Reduction.SUM) if parameter in replicated else split)
    options = {
        "ignored_params": replicated,
        "shard_placement_fn": lambda parameter: Shard(dims.get(parameter, 0)),
        "mesh": mesh.device_mesh["fsdp"],
        "mp_policy": MixedPrecisionPolicy(mesh.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(mesh.device.type == "cuda") if cfg.fsdp_cpu_offload else OffloadPolicy(),
    }
    if mesh.expert_device_mesh is not None:  # fewer ranks hold the same experts, so those are a group of their own
        for stacked in experts:
            own_options = options | {"mesh": mesh.expert_device_mesh}
            fully_shard(stacked, reshard_after_forward=cfg.fsdp_reshard_after_forward, **own_options)  # type: ignore[call-overload]
    for stage in stages:
        for block in stage.blocks():
            fully_shard(block, reshard_after_forward=cfg.fsdp_reshard_after_forward, **options)  # type: ignore[call-overload]
        # The embedding and the head stay in one group, as a tie needs. The backward pass starts with them.
        fully_shard(stage, reshard_after_forward=False, **options)  # type: ignore[call-overload]
    for _, module in stages.named_modules():
        if isinstance(module, FSDPModule):
            # The engine divides once, by the step's count. On the root alone, these would leave the blocks averaging.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def _dim_of_stack(stack: nn.Parameter, axis: Axis) -> int:
    """Split by experts, 8 of them on 64 ranks would be padded to 64. FSDP can't pad the next dimension at all."""
    return 1 if len(stack) % axis.size and stack.shape[1] % axis.size == 0 else 0


def prepare_backward(stage: Stage, last: bool, keep_weights: bool) -> None:
    """With `keep_weights`, the gathered weights last until the step's last backward pass."""
    if isinstance(stage, FSDPModule):
        stage.set_reshard_after_backward(last or not keep_weights)


@contextmanager
def gathered_weights(stages: Stages) -> Iterator[None]:
    """Gather all of this rank's stages once. Collective, but the forward passes inside need no other FSDP rank.

    FSDP's own hooks are off meanwhile. They would record each pass for the next backward pass to prefetch by, and ranks
    that had made different passes would then ask for different collectives.
    """
    with bf16_copies(stages), ExitStack() as undo:
        for _, module in list(stages.named_modules()):
            if not isinstance(module, FSDPModule):
                continue
            undo.callback(module.reshard)
            module.unshard()
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = getattr(module, name)
                undo.callback(setattr, module, name, hooks)
                setattr(
                    module, name, OrderedDict((key, hook) for key, hook in hooks.items() if not _is_fsdp_hook(hook))
                )
        yield


def _is_fsdp_hook(hook: object) -> bool:
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp")


def release_weights(stages: Stages) -> None:
    """After passes with no backward pass, which is what otherwise frees the gathered weights."""
    for _, module in stages.named_modules():
        if isinstance(module, FSDPModule):
            module.reshard()
