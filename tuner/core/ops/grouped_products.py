"""Products of rows that are sorted by expert, each with its own expert's matrix.

A GPU does them all in one kernel. A CPU takes the experts in turn, on views of the stacked weights.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.ops.matmul import add_product
from tuner.core.ops.products import gradient_so_far

_ALIGNMENT = 8  # grouped_mm needs rows of a multiple of 16 bytes, in bf16
_FIRST_GROUPED_CAPABILITY = (9, 0)  # on earlier GPUs, grouped_mm is itself a loop

ReadMatrices = Callable[[int | slice], Tensor]
"""Gives one expert's matrix, or a stack of several."""


class Stack(NamedTuple):
    """A matrix for each of this rank's experts."""

    held: Tensor  # the parameter
    read: ReadMatrices  # as [out, in], however it is held
    in_features: int
    out_features: int
    transposed: bool = False  # `held` is [experts, in, out]


class LowRank(NamedTuple):
    """Each expert's matrix acts as `matrix + scale * b @ a`."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, out, rank]
    scale: float


class Groups:
    """Which rows are whose: expert `e` has those from `ends[e - 1]` to `ends[e]`, and every row has an expert."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        self.ends = ends  # [experts], int32
        self.rows = rows

    def multiply(
        self, x: Tensor, matrices: ReadMatrices, width: int, *, transpose: bool, total: Tensor | None = None
    ) -> Tensor:
        """Each row of `x` times its expert's matrix, [rows, width]. With `total`, the result is added to that."""
        if has_grouped_kernel(x, width):
            stack = matrices(slice(None))
            product = nn.functional.grouped_mm(x, stack.mT if transpose else stack, offs=self.ends)
            return product if total is None else total.add_(product)
        result = x.new_empty(len(x), width) if total is None else total
        for expert, rows in self._runs.items():
            matrix = matrices(expert)
            add_product(result[rows], x[rows], matrix.T if transpose else matrix, overwrite=total is None)
        return result

    def outer(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        """For each expert, `left.T @ right` over its rows, [experts, left's width, right's width]. Likewise `total`."""
        if has_grouped_kernel(left, right.shape[1]):
            product = nn.functional.grouped_mm(left.T, right, offs=self.ends)
            return product if total is None else total.add_(product)
        result = left.new_empty(len(self.ends), left.shape[1], right.shape[1]) if total is None else total
        for expert in range(len(self.ends)):
            if rows := self._runs.get(expert):
                add_product(result[expert], left[rows].T, right[rows], overwrite=total is None)
            elif total is None:
                result[expert].zero_()
        return result

    @cached_property
    def _runs(self) -> dict[int, slice]:
        """The rows of each expert that has any."""
        share = self.rows // len(self.ends)
        sizes = hardware().read_counts(self.ends.diff(prepend=self.ends.new_zeros(1)), balanced=share, most=share)
        runs, start = {}, 0
        for expert, size in enumerate(sizes):
            if size:
                runs[expert] = slice(start, start + size)
            start += size
        return runs


def has_grouped_kernel(x: Tensor, width: int) -> bool:
    aligned = x.shape[1] % _ALIGNMENT == 0 and width % _ALIGNMENT == 0
    fast = x.dtype == torch.bfloat16 and hardware().cuda_capability(x) >= _FIRST_GROUPED_CAPABILITY
    return fast and aligned and len(x) > 0


def grouped_linear(
    make_input: Callable[..., Tensor], sources: list[Tensor], stack: Stack, low_rank: LowRank | None, groups: Groups
) -> Tensor:
    """`make_input(*sources)`, [rows, in], times each row's matrix: [rows, out].

    Only `sources` are kept for the backward pass, which makes the input again. That is cheap beside the product, and
    an input has `top_k` rows for each token.
    """
    a, b, scale = low_rank or (None, None, 0.0)
    if a is not None and b is not None and hardware().is_cuda(a) and (missing := -a.shape[1] % _ALIGNMENT):
        a, b = nn.functional.pad(a, (0, 0, 0, missing)), nn.functional.pad(b, (0, missing))
    return _GroupedLinear.apply(stack.held, a, b, (make_input, stack, scale, groups), *sources)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, held: Tensor, a: Tensor | None, b: Tensor | None, settings: Any, *sources: Tensor) -> Tensor:
        make_input, stack, scale, groups = settings
        x, low, y = make_input(*sources), None, None
        if a is not None and b is not None:
            low = groups.multiply(x, a.__getitem__, a.shape[1], transpose=True).mul_(scale)
            y = groups.multiply(low, b.__getitem__, stack.out_features, transpose=True)
        ctx.settings, ctx.factors = settings, (a, b)
        ctx.save_for_backward(low, *sources)
        return groups.multiply(x, stack.read, stack.out_features, transpose=True, total=y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (make_input, stack, scale, groups), (a, b), grad = ctx.settings, ctx.factors, grad.contiguous()
        low, *saved = ctx.saved_tensors
        wanted = ctx.needs_input_grad[4:]
        sources = [source.detach().requires_grad_(needed) for source, needed in zip(saved, wanted, strict=True)]
        with torch.enable_grad():
            made = make_input(*sources)
        x = made.detach()

        grad_held = grad_a = grad_b = grad_x = None
        if ctx.needs_input_grad[0]:
            so_far = gradient_so_far(stack.held)
            total = groups.outer(x, grad, so_far) if stack.transposed else groups.outer(grad, x, so_far)
            grad_held = total if so_far is None else None
        if low is not None:
            grad_low = groups.multiply(grad, b.__getitem__, a.shape[1], transpose=False).mul_(scale)
            grad_a, grad_b = groups.outer(grad_low, x), groups.outer(low, grad).mT
            if any(wanted):
                grad_x = groups.multiply(grad_low, a.__getitem__, stack.in_features, transpose=False)
        if not any(wanted):
            return grad_held, grad_a, grad_b, None, *(None for _ in sources)
        grad_x = groups.multiply(grad, stack.read, stack.in_features, transpose=False, total=grad_x)
        grads = iter(torch.autograd.grad(made, [source for source in sources if source.requires_grad], grad_x))
        return grad_held, grad_a, grad_b, None, *(next(grads) if needed else None for needed in wanted)
