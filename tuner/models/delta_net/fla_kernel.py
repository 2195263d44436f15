"""flash-linear-attention's kernel for the delta rule, on a GPU where it is installed and agrees with the plain one."""

import importlib.util
import logging
from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

from tuner.core.hardware import hardware
from tuner.models.delta_net.delta_rule import DeltaInputs, chunked_delta_rule
from tuner.models.delta_net.segment_tree import SegmentTree
from tuner.models.kernel_check import fault_of, require_close

log = logging.getLogger("tuner")


def fla_suits(x: DeltaInputs) -> bool:
    """It has no fp32 form. A plan's trace takes the plain kernel, which needs more memory."""
    if not (hardware().is_real and hardware().is_cuda(x.v) and x.v.dtype == torch.bfloat16):
        return False
    return fla_agrees(x.k.shape[1:], x.v.shape[1:], x.v.device)


def fla_delta_rule(x: DeltaInputs, tree: SegmentTree) -> Tensor:
    """As `chunked_delta_rule`, with one call for each level of the tree."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    repeats = x.v.shape[1] // x.k.shape[1]
    whole = x.q.repeat_interleave(repeats, 1), x.k.repeat_interleave(repeats, 1), x.v, x.log_decay, x.log_beta.exp()
    levels, output, finals = tree.levels, torch.empty_like(x.v), None
    for level in levels:
        inputs = [each if len(levels) == 1 else each[level.tokens] for each in whole]
        part, finals = chunk_gated_delta_rule(
            *(each.contiguous()[None] for each in inputs),
            initial_state=None if finals is None else finals[level.parents],
            output_final_state=level is not levels[-1],
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=level.cu_seqlens,
        )
        if len(levels) == 1:
            return part[0]
        output = output.index_copy(0, level.tokens, part[0])
    return output


@cache
def fla_agrees(key_shape: tuple[int, ...], value_shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether it gives the plain kernel's outputs and gradients, for heads of these shapes and a shared prefix."""
    if importlib.util.find_spec("fla") is None:
        log.info("Gated DeltaNet runs in plain torch. `pip install flash-linear-attention` gives it a faster kernel.")
        return False
    if fault := fault_of(lambda: _compare(key_shape, value_shape, device)):
        log.warning(f"flash-linear-attention can't be used ({fault}), so Gated DeltaNet runs in plain torch.")
    return fault is None


def _compare(key_shape: tuple[int, ...], value_shape: tuple[int, ...], device: torch.device) -> None:
    tree, generator = SegmentTree([70, 3, 90, 40], [-1, 0, 0, -1], device), torch.Generator().manual_seed(0)
    shapes = key_shape, key_shape, value_shape, value_shape[:1], value_shape[:1], value_shape
    q, k, v, a, b, grad = (torch.randn(tree.starts[-1], *each, generator=generator).to(device) for each in shapes)
    inputs = q.bfloat16(), k.bfloat16(), v.bfloat16(), -0.1 * a.abs(), -b.abs()

    def with_gradients(kernel: Callable[[DeltaInputs, SegmentTree], Tensor], parts: Iterable[Tensor]) -> list[Tensor]:
        x = DeltaInputs(*(part.detach().requires_grad_() for part in parts))
        output = kernel(x, tree)
        return [output.detach(), *torch.autograd.grad(output, x, grad.to(output.dtype))]

    expected = with_gradients(chunked_delta_rule, map(Tensor.float, inputs))
    require_close(with_gradients(fla_delta_rule, inputs), expected, "the plain kernel")
