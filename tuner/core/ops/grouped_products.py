"""Products of rows that are sorted by expert, each with its own expert's matrix.

A recent GPU takes all experts as one group, with one kernel for each product. Elsewhere each expert is a group, on
views of the stacked weights: its temporaries then stay in the processor's cache, and leave no large holes in the heap.

oneDNN spends a millisecond and most of a megabyte on each new shape, and an expert's rows differ from step to step. So
a group is padded to one of a few lengths, and LoRA's thin products stay with torch's usual library.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.ops.matmul import add_product, prefers_onednn
from tuner.core.ops.token_dispatch import Dispatch

ALIGNMENT = 8  # grouped_mm needs rows of a multiple of 16 bytes, in bf16
_FIRST_GROUPED_CAPABILITY = (9, 0)  # on earlier GPUs, grouped_mm is itself a loop
_THIN = 32  # the widest matrix that counts as thin
_LENGTH_BITS = 4  # a padded length has this many significant bits, which adds 4% to the rows on average


class ExpertGroup:
    """Consecutive `rows` of a dispatch, and their `experts`, which index a stack. This class is for one expert.

    `padded` is its place among all groups' rows with their padding. A row of padding has token 0, with the weight 0.
    """

    def __init__(self, dispatch: Dispatch, experts: int | slice, rows: slice, padded: slice) -> None:
        self.experts, self.rows, self.padded = experts, rows, padded
        self.size = rows.stop - rows.start
        self._dispatch = dispatch

    def take(self, by_row: Tensor) -> Tensor:
        """Its part of a value for each of the dispatch's rows, with zeros for the padding."""
        padding = self.padded.stop - self.padded.start - self.size
        return nn.functional.pad(by_row[self.rows], (0, padding)) if padding else by_row[self.rows]

    def multiply(self, x: Tensor, matrix: Tensor, total: Tensor | None = None, *, overwrite: bool = False) -> Tensor:
        """Each row of `x` times its expert's matrix, [in, out], added to any `total` or written over it."""
        if total is None:
            total, overwrite = x.new_empty(len(x), matrix.shape[1]), True
        if min(matrix.shape) <= _THIN:
            return total.addmm_(x, matrix, beta=int(not overwrite))
        return add_product(total, x, matrix, overwrite)

    def outer(self, left: Tensor, right: Tensor, stack: Tensor, *, overwrite: bool) -> None:
        """Add `left.T @ right`, over each expert's rows, to that expert's matrix in `stack`."""
        total = stack[self.experts]
        if right.shape[1] <= _THIN:  # several times as fast with the thin one first
            _put(total, (right.T @ left).T, overwrite)
        elif left.shape[1] <= _THIN:
            _put(total, left.T @ right, overwrite)
        else:
            add_product(total, left.T, right, overwrite)

    def add_to_tokens(self, total: Tensor | None, y: Tensor, token_count: int) -> Tensor:
        """Add each row to its token's in `total`, which is None for the first group."""
        if total is None:
            total = y.new_zeros(token_count, y.shape[1], dtype=torch.float32)
        return total.index_add_(0, self._dispatch.tokens[self.rows], y[: self.size].float())


class AllExperts(ExpertGroup):
    """Where a group of one expert takes a matrix, this takes a stack."""

    def __init__(self, dispatch: Dispatch) -> None:
        super().__init__(dispatch, slice(None), slice(0, dispatch.rows), slice(0, dispatch.rows))

    def multiply(self, x: Tensor, matrix: Tensor, total: Tensor | None = None, *, overwrite: bool = False) -> Tensor:
        product = nn.functional.grouped_mm(x, matrix, offs=self._dispatch.ends)
        return product if total is None else _put(total, product, overwrite)

    def outer(self, left: Tensor, right: Tensor, stack: Tensor, *, overwrite: bool) -> None:
        _put(stack, nn.functional.grouped_mm(left.T, right, offs=self._dispatch.ends), overwrite)

    def add_to_tokens(self, total: Tensor | None, y: Tensor, token_count: int) -> Tensor:
        return self._dispatch.to_tokens(y)


def _put(total: Tensor, term: Tensor, overwrite: bool) -> Tensor:
    return total.copy_(term) if overwrite else total.add_(term)


def groups_of(dispatch: Dispatch, x: Tensor, widths: Iterable[int]) -> list[ExpertGroup]:
    """Every expert is in one, with or without rows. `widths` are those of the matrices."""
    if dispatch.rows and has_grouped_kernel(x) and all(width % ALIGNMENT == 0 for width in widths):
        return [AllExperts(dispatch)]
    share, pads = dispatch.rows // len(dispatch.ends), prefers_onednn(x)
    groups, rows, padded = [], slice(0, 0), slice(0, 0)
    for expert, size in enumerate(hardware().read_counts(dispatch.counts, balanced=share, most=share)):
        unit = 2 ** max(0, size.bit_length() - _LENGTH_BITS) if pads else 1
        rows, padded = slice(rows.stop, rows.stop + size), slice(padded.stop, padded.stop + size + -size % unit)
        groups.append(ExpertGroup(dispatch, expert, rows, padded))
    return groups


def has_grouped_kernel(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and hardware().cuda_capability(x) >= _FIRST_GROUPED_CAPABILITY
