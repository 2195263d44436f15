"""Weights prepared once for many passes of a few tokens each, during which they do not change.

An adapter is merged into a copy of its weight, NF4 is unpacked, and the weights that share an input become one matrix,
in the layout that the processor reads fastest. No parameter is written to. Copies are made at first use, for as long as
their allowance of memory lasts. The other weights are used as they are held.

Only fp32 is merged. In bf16 the sum would round a small adapter away, and the samples would be the base model's.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from tuner.core.ops.linear import LowRankUpdate, Products, Projection
from tuner.core.ops.matmul import can_pack, multiply, packed_product
from tuner.core.ops.output_layer import OutputLayer
from tuner.core.ops.routed_mlp import Stack
from tuner.core.ops.stacked_experts import StackedExperts


@contextmanager
def frozen_weights(models: Iterable[nn.Module], copy_bytes: int) -> Iterator[None]:
    """For passes with no dropout and no gradient. The copies take at most `copy_bytes`, and are freed afterwards."""
    frozen = _FrozenWeights(copy_bytes)
    modules = [each for model in models for each in model.modules() if isinstance(each, Projection | StackedExperts)]
    for module in modules:
        module.freeze(frozen.products if isinstance(module, Projection) else partial(frozen.stack, module))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for module in modules:
            module.freeze(None)


class _FrozenWeights:
    def __init__(self, copy_bytes: int) -> None:
        self._bytes_left = copy_bytes
        self._products: dict[tuple[Projection, ...], Products | None] = {}
        self._stacks: dict[tuple[StackedExperts, str], Stack] = {}

    def products(self, projections: tuple[Projection, ...]) -> Products | None:
        """None where a format such as float8 has a product of its own."""
        if projections not in self._products:
            is_plain = all(projection.has_plain_product for projection in projections)
            self._products[projections] = self._prepare(projections) if is_plain else None
        return self._products[projections]

    def stack(self, experts: StackedExperts, name: str, stack: Stack) -> Stack:
        if (experts, name) not in self._stacks:
            self._stacks[experts, name] = self._prepare_stack(stack, is_packed=experts.has_format(name))
        return self._stacks[experts, name]

    def _prepare(self, projections: tuple[Projection, ...]) -> Products:
        first, widths = projections[0], [projection.local_rows for projection in projections]
        readers = [projection.matrix_reader() for projection in projections]
        updates: list[LowRankUpdate | None] = [None]
        if isinstance(first, OutputLayer):  # its adapter replaces rows
            readers = [partial(Tensor.detach, first.adapted(readers[0]()))]
        else:
            updates = [None if p.adapter is None else p.adapter.low_rank_update(p) for p in projections]
        like = readers[0]().detach()
        merges = like.dtype == torch.float32 and any(updates)
        gains = merges or can_pack(like) or any(projection.has_format for projection in projections)
        if not (gains and self._take(sum(widths) * like.shape[1] * like.itemsize)):
            return partial(_with_updates, lambda x: [multiply(x, read().T) for read in readers], updates)
        matrices = [read() for read in readers]
        if merges:
            matrices = [each.merged(m) if each else m for m, each in zip(matrices, updates, strict=True)]
        joined = _joined_products(torch.cat(matrices) if len(matrices) > 1 else matrices[0].detach(), widths)
        return partial(_with_updates, joined, updates) if any(updates) and not merges else joined

    def _prepare_stack(self, stack: Stack, is_packed: bool) -> Stack:
        (inputs, outputs), held = stack.features, stack.held
        low_rank = stack.low_rank if held.dtype == torch.float32 else None
        if not ((low_rank or is_packed) and self._take(len(held) * outputs * inputs * held.itemsize)):
            return stack
        copy = stack.read(0).new_empty(len(held), outputs, inputs)
        for expert, matrix in enumerate(copy):
            matrix.copy_(stack.read(expert))
        if low_rank:
            copy.baddbmm_(low_rank.b, low_rank.a, alpha=low_rank.scale)
        return Stack(copy, copy.__getitem__, stack.features, False, None if low_rank else stack.low_rank)

    def _take(self, size: int) -> bool:
        if fits := size <= self._bytes_left:
            self._bytes_left -= size
        return fits


def _joined_products(matrix: Tensor, widths: list[int]) -> Products:
    product: Callable[[Tensor], Tensor] = packed_product(matrix) if can_pack(matrix) else partial(multiply, b=matrix.T)
    return (lambda x: product(x).split_with_sizes(widths, dim=1)) if len(widths) > 1 else lambda x: [product(x)]


def _with_updates(products: Products, updates: Sequence[LowRankUpdate | None], x: Tensor) -> list[Tensor]:
    return [update.added(x, y) if update else y for y, update in zip(products(x), updates, strict=True)]
