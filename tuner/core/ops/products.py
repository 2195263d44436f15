"""Products with weights, whose backward pass adds to the gradient that earlier micro-batches left.

Autograd is not told of such an addition, so a parameter's gradient hooks fire only for a step's first micro-batch.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from tuner.core.mesh import Axis
from tuner.core.ops.matmul import add_product, multiply
from tuner.core.params import local


def products(x: Tensor, *weights: Tensor, copied_to: Axis | None = None) -> tuple[Tensor, ...]:
    """`x`, [tokens, in], times this rank's share of each weight, [out, in], transposed. Each is [tokens, out].

    `copied_to` stands for `copy_to_group` on `x`. Its all-reduce then runs in place, beside the weights' gradients.
    """
    outputs = _Products.apply(x, copied_to, *weights)
    # Filled only now: a checkpoint's second pass ends once the last input is saved, and so skips the last product.
    with torch.no_grad():
        for weight, output in zip(weights, outputs, strict=True):
            multiply(x, local(weight).T, out=output.detach())
    return outputs


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """The gradient that earlier micro-batches left. Adding to it in place spares a weight-sized temporary."""
    return local(weight.grad) if weight.is_leaf and weight.grad is not None else None


def laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of this rank's share, as a DTensor if the weight is one."""
    if not isinstance(weight, DTensor):
        return gradient
    return DTensor.from_local(
        gradient, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, copied_to: Axis | None, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.weights, ctx.copied_to = weights, copied_to
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None)
        return tuple(x.new_empty(len(x), len(local(weight))) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad_x: Tensor | None = None
        summing = None
        if ctx.needs_input_grad[0]:
            for weight, grad in zip(ctx.weights, grads, strict=True):
                grad_x = multiply(grad, local(weight)) if grad_x is None else add_product(grad_x, grad, local(weight))
            if ctx.copied_to is not None:
                summing = dist.all_reduce(grad_x, group=ctx.copied_to.group, async_op=True)
        grad_weights: list[Tensor | None] = []
        for weight, grad, needed in zip(ctx.weights, grads, ctx.needs_input_grad[2:], strict=True):
            so_far = gradient_so_far(weight) if needed else None
            if so_far is not None:
                add_product(so_far, grad.T, x)
            grad_weights.append(laid_out_like(weight, multiply(grad.T, x)) if needed and so_far is None else None)
        if summing is not None:
            summing.wait()
        return grad_x, None, *grad_weights
