"""Collectives that autograd can see through. Each does nothing on an axis of size 1.

Gathering and scattering work on the first dimension, the rows: [rows, ...] becomes [rows x ranks, ...], and back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tuner.core.hardware import hardware
from tuner.core.mesh import Axis

_Operation = Callable[[Tensor, Axis], Tensor]


def reduce_from_group(x: Tensor, axis: Axis) -> Tensor:
    """The sum of every rank's part, after which all ranks compute the same."""
    return _paired(x, axis, _all_reduce, _identity)


def reduce_from_group_in_place(x: Tensor, axis: Axis) -> Tensor:
    """The same without a copy, for a product that nothing else uses."""
    if axis.size == 1 or x._base is not None or not x.is_contiguous():
        return reduce_from_group(x, axis)
    return _SumInPlace.apply(x, axis)


def copy_to_group(x: Tensor, axis: Axis) -> Tensor:
    """A value that all ranks hold and that each goes on to use for its own part, so its gradient is their sum."""
    return _paired(x, axis, _identity, _all_reduce)


def gather_from_group(x: Tensor, axis: Axis) -> Tensor:
    """Every rank's rows, which each goes on to use for its own part."""
    return _paired(x, axis, all_gather, _reduce_scatter)


def gather_replicated(x: Tensor, axis: Axis) -> Tensor:
    """Every rank's rows, after which all ranks compute the same."""
    return _paired(x, axis, all_gather, own_rows)


def reduce_scatter_to_group(x: Tensor, axis: Axis) -> Tensor:
    """This rank's rows of the sum of every rank's part."""
    return _paired(x, axis, _reduce_scatter, all_gather)


def all_to_all(x: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """Send each rank in turn its number of `x`'s rows, and return the rows that they send here."""
    return _paired(x, axis, partial(_all_to_all, sent, received), partial(_all_to_all, received, sent))


def own_rows(x: Tensor, axis: Axis) -> Tensor:
    rows = len(x) // axis.size
    return x.narrow(0, axis.rank * rows, rows)


def all_gather(x: Tensor, axis: Axis) -> Tensor:
    """Every rank's rows, outside autograd."""
    with hardware().communicating():
        whole = x.new_empty(len(x) * axis.size, *x.shape[1:])
        # gloo reads a non-contiguous tensor wrongly, and says nothing.
        _all_gather_single(whole, x.contiguous(), group=axis.group)
    return whole


# torch 2.13 renamed these two, and warns about the old names.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _identity(x: Tensor, axis: Axis) -> Tensor:
    return x.view_as(x)


def _all_reduce(x: Tensor, axis: Axis) -> Tensor:
    with hardware().communicating():
        total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=axis.group)
    return total


def _reduce_scatter(x: Tensor, axis: Axis) -> Tensor:
    with hardware().communicating():
        part = x.new_empty(len(x) // axis.size, *x.shape[1:])
        _reduce_scatter_single(part, x.contiguous(), group=axis.group)
    return part


def _all_to_all(sent: list[int], received: list[int], x: Tensor, axis: Axis) -> Tensor:
    with hardware().communicating():
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=axis.group)
    return result


def _paired(x: Tensor, axis: Axis, forward: _Operation, backward: _Operation) -> Tensor:
    return x if axis.size == 1 else _Paired.apply(x, axis, forward, backward)


class _SumInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis) -> Tensor:
        ctx.mark_dirty(x)
        dist.all_reduce(x, group=axis.group)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, forward: _Operation, backward: _Operation) -> Tensor:
        ctx.axis, ctx.operation = axis, backward
        return forward(x, axis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return ctx.operation(grad, ctx.axis), None, None, None
