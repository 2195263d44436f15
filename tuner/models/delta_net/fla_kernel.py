"""flash-linear-attention's kernel for the delta rule, on a GPU where it is installed and agrees with the plain one."""

import importlib.util
import logging
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tuner.core.hardware import hardware
from tuner.models.delta_net.delta_rule import DeltaInputs, chunked_delta_rule
from tuner.models.delta_net.segment_tree import SegmentTree

log = logging.getLogger("tuner")
_TOLERANCE = 0.05  # of a tensor's norm. Rounding to bf16 stays well below it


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
    try:
        error = _largest_error(key_shape, value_shape, device)
        problem = None if error < _TOLERANCE else f"differs from the plain kernel by {error:.0%}"
    except Exception as failure:  # Triton refuses some GPUs and head sizes, each with an error of its own
        problem = f"fails here ({type(failure).__name__}: {failure})"
    if problem:
        log.warning(f"flash-linear-attention {problem}, so Gated DeltaNet runs in plain torch.")
    return problem is None


def _largest_error(key_shape: tuple[int, ...], value_shape: tuple[int, ...], device: torch.device) -> float:
    tree, generator = SegmentTree([70, 3, 90, 40], [-1, 0, 0, -1], device), torch.Generator().manual_seed(0)
    shapes = key_shape, key_shape, value_shape, value_shape[:1], value_shape[:1], value_shape
    results = []
    # This may run inside an activation checkpoint, which must not count these tensors among its own.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        q, k, v, a, b, grad = (torch.randn(tree.starts[-1], *each, generator=generator).to(device) for each in shapes)
        parts = q.bfloat16(), k.bfloat16(), v.bfloat16(), -0.1 * a.abs(), -b.abs()
        x = DeltaInputs(*(part.requires_grad_() for part in parts))
        for kernel in (fla_delta_rule, chunked_delta_rule):
            output = kernel(x, tree)
            results.append([output.detach(), *torch.autograd.grad(output, x, grad.bfloat16())])
    errors = [
        ((theirs - ours).float().norm() / ours.float().norm()).item() for theirs, ours in zip(*results, strict=True)
    ]
    return float(np.max(errors))  # which a NaN makes NaN
