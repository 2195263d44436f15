"""What each code of a low-bit moment stands for, as a share of its block's largest value.

These are the formats of torchao's AdamW8bit and AdamW4bit. Checkpoints hold codes and no table, so a table must never
change.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class CodeTable(NamedTuple):
    levels: Tensor  # by code, rising
    upper_bounds: Tensor  # by code: halfway to the next level
    lowest_codes: Tensor  # by the top 16 bits of an fp32 value: the lowest code that such a value can get

    def nearest_codes(self, values: Tensor) -> Tensor:
        """What `torch.bucketize` gives for fp32 values, without its search, which is slow and does not fuse on CPU.

        No two bounds have the same top 16 bits, so one comparison settles the code.
        """
        codes = self.lowest_codes[(values.view(torch.int32) >> 16) & 0xFFFF]
        return codes + (values > self.upper_bounds[codes])


def _by_decades(decades: int, *, signed: bool) -> list[float]:
    """The dynamic format (arXiv:1511.04561): 0, 1, and evenly spaced levels in each power of ten.

    Each higher decade has twice as many. Without a sign, the spare bit doubles them all.
    """
    levels = [0.0, 1.0]
    for decade in range(decades):
        count = 2**decade if signed else 2 ** (decade + 1)
        edges = torch.linspace(0.1, 1, count + 1, dtype=torch.float32, device="cpu")
        middles = ((edges[:-1] + edges[1:]) / 2 * 10 ** (decade + 1 - decades)).tolist()
        levels += middles
        if signed:
            levels += [-middle for middle in middles]
    return sorted(levels)


# By bits: of the mean, and of the square. Made on import, since a plan's fake tensors would have no values.
LEVELS = {
    8: (_by_decades(7, signed=True), _by_decades(7, signed=False)),
    4: (_by_decades(3, signed=True), [sixteenths / 16 for sixteenths in range(1, 17)]),  # a square is never 0
}


@cache
def code_tables(bits: int, device: torch.device) -> tuple[CodeTable, ...]:
    """Of the mean and of the square."""
    return tuple(_table(np.array(levels, np.float32), device) for levels in LEVELS[bits])


def _table(levels: np.ndarray, device: torch.device) -> CodeTable:
    bounds = (levels[1:] + levels[:-1]) / 2
    top_bits = np.arange(2**16, dtype=np.uint32) << 16
    lowest_values = np.where(top_bits >> 31, top_bits | 0xFFFF, top_bits).view(np.float32)  # negative ones count down
    columns = levels, np.append(bounds, np.float32(np.inf)), np.searchsorted(bounds, lowest_values).astype(np.int32)
    return CodeTable(*(torch.from_numpy(column).to(device) for column in columns))
