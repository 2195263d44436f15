"""Float8 products for a projection's output and its input's gradient. The weight's gradient stays in full precision.

Each token and each row of the weight has its own scale, taken over all TP ranks. No scale spans tokens, so neither
the layout nor the division into micro-batches changes one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tuner.core.hardware import hardware
from tuner.core.libraries import unstable_api
from tuner.core.mesh import Axis
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection, WeightFormat
from tuner.core.ops.products import laid_out_like
from tuner.core.params import local

_FLOAT8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FLOAT8).max


def _row_scales(x: Tensor) -> Tensor:
    return x.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / _LARGEST


def _cast(x: Tensor, scales: Tensor) -> Tensor:
    return (x.float() / scales).clamp(-_LARGEST, _LARGEST).to(_FLOAT8).contiguous()


def _scale_and_cast(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = _row_scales(x)
    return _cast(x, scales), scales


class Float8(WeightFormat):
    def __init__(self) -> None:
        self.row_scales, self.cast = Kernel(_row_scales, varying=1), Kernel(_cast, varying=2)
        self.scale_and_cast = Kernel(_scale_and_cast, varying=1)

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        return _Product.apply(x, projection.weight, self, projection)

    def multiply(self, left: Tensor, right: Tensor, split: Axis, *, fast_accumulation: bool) -> Tensor:
        """`left @ right.T`, where the ranks of `split` each hold some of the columns of both.

        Fast accumulation sums in less than fp32. As in torchao, that is for the forward pass only.
        """
        (a, a_scales), (b, b_scales) = self._quantise(left, split), self._quantise(right, split)
        if _has_kernel(left, right):
            with unstable_api("enable_fp8_training", "torch", "set it to false"):
                return torch._scaled_mm(
                    a, b.T, a_scales, b_scales.T, out_dtype=left.dtype, use_fast_accum=fast_accumulation
                )
        return (a.float() @ b.float().T * a_scales * b_scales.T).to(left.dtype)

    def _quantise(self, x: Tensor, split: Axis) -> tuple[Tensor, Tensor]:
        if split.size == 1:
            return self.scale_and_cast(x)
        scales = self.row_scales(x)
        dist.all_reduce(scales, dist.ReduceOp.MAX, group=split.group)
        return self.cast(x, scales), scales


def _has_kernel(left: Tensor, right: Tensor) -> bool:
    fits = left.dtype == torch.bfloat16 and all(size % 16 == 0 for size in right.shape)
    return fits and hardware().cuda_capability(left) >= (8, 9)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, float8: Float8, projection: Projection) -> Tensor:
        rowwise = projection.style == "rowwise"
        ctx.weight, ctx.float8, ctx.split = weight, float8, Axis() if rowwise else projection.tp
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        split = projection.tp if rowwise else Axis()
        return float8.multiply(x.detach(), local(weight).detach(), split, fast_accumulation=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x,), (of_x, of_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            ctx.float8.multiply(grad, local(ctx.weight).detach().T, ctx.split, fast_accumulation=False)
            if of_x
            else None,
            laid_out_like(ctx.weight, grad.T @ x) if of_weight else None,
            None,
            None,
        )
