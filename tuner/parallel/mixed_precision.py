"""`mixed` precision without FSDP: passes run on bf16 copies of the fp32 master weights, and gradients add up in fp32.

FSDP would cast and copy every weight and gradient several times for each micro-batch, even with nothing to gather.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from tuner.core.params import local
from tuner.core.stage import Stages


def uses_bf16_copies(stages: Stages) -> bool:
    """Where FSDP runs, it casts the weights itself as it gathers them."""
    return stages.mesh.precision == "mixed" and not isinstance(stages[0], FSDPModule)


@contextmanager
def bf16_copies(stages: Stages) -> Iterator[None]:
    """Inside, the modules hold copies in place of their master weights. Each entry casts anew, so none is stale."""
    masters = _master_weights(stages) if uses_bf16_copies(stages) else []
    copies: dict[nn.Parameter, nn.Parameter] = {}  # tied weights share one
    try:
        for module, name, master in masters:
            if master not in copies:
                copies[master] = _copy_of(master)
            setattr(module, name, copies[master])
        yield
    finally:
        for module, name, master in masters:
            setattr(module, name, master)


def _master_weights(stages: Stages) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """Each with the module that holds it, and its name there. Frozen weights are in bf16 already."""
    never_rounded = stages.fp32_parameters()
    return [
        (module, name, parameter)
        for _, module in stages.named_modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.dtype == torch.float32 and parameter not in never_rounded
    ]


def _copy_of(master: nn.Parameter) -> nn.Parameter:
    # A leaf. Autograd would run a cast's backward last, and so hold the whole model's bf16 gradients until then.
    copy = nn.Parameter(master.detach().bfloat16(), master.requires_grad)
    if master.requires_grad:
        copy.register_post_accumulate_grad_hook(partial(_move_gradient, master))
    return copy


def _move_gradient(master: nn.Parameter, copy: Tensor) -> None:
    gradient, copy.grad = copy.grad, None
    if gradient is None:
        return
    if master.grad is None:  # through autograd, which casts it and calls the master's hooks, as optimizer_in_bwd needs
        master.backward(gradient)
    else:
        local(master.grad).add_(local(gradient))
