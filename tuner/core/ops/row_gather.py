"""Taking rows of which some are taken many times, as those of a shared prefix are."""

from typing import Any

import torch
from torch import Tensor


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, [len(index), ...]. A row sums its gradients in fp32, where CUDA would add them in the row's type."""
    return _GatherRows.apply(x, index)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        for index, part in zip(ctx.index.split(len(total)), grad.split(len(total)), strict=True):
            total.index_add_(0, index, part.float())
        return total.to(grad.dtype), None
