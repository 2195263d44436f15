"""Trading a part of every matrix for the whole of some, so that work on whole matrices is shared out among the ranks.

The trade follows the parameter's placement, one mesh axis at a time. Ranks that hold chunks of the same matrices make
an all-to-all; replicas each keep a share. Ranks that hold other experts or other layers have nothing to exchange.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.core.mesh import Axis
from tuner.core.ops.collectives import all_gather, all_to_all
from tuner.core.params import Shard
from tuner.core.placement import Split


class _Level(NamedTuple):
    """The trade along one axis."""

    axis: Axis
    dim: int | None = None  # -2 where the ranks split the rows, -1 the columns; None for replicas
    extent: int = 0  # of that dimension, before this split
    chunk: int = 0  # after it, with padding

    def shares(self, count: int) -> list[int]:
        """How many of `count` matrices each rank takes. The first has the most."""
        most = -(-count // self.axis.size)
        return [max(0, min(most, count - rank * most)) for rank in range(self.axis.size)]

    def collect(self, parts: Tensor) -> Tensor:
        axis, shares = self.axis, self.shares(len(parts))
        if self.dim is None:
            return parts.split(shares)[axis.rank]
        own = shares[axis.rank]
        received = all_to_all(parts, shares, [own] * axis.size, axis).unflatten(0, (axis.size, own))
        return torch.cat(received.unbind(), self.dim).narrow(self.dim, 0, self.extent)

    def hand_back(self, matrices: Tensor, count: int) -> Tensor:
        axis, shares = self.axis, self.shares(count)
        if self.dim is None:
            return all_gather(_padded(matrices, 0, shares[0]), axis)[:count]
        chunks = _padded(matrices, self.dim, self.chunk * axis.size).split(self.chunk, self.dim)
        return all_to_all(torch.cat(chunks), [len(matrices)] * axis.size, shares, axis)


@dataclass(frozen=True)
class MatrixExchange:
    """Equal for parameters whose matrices have one shape and one placement, which can then travel together."""

    shape: tuple[int, int]  # of a whole matrix
    part_shape: tuple[int, int]  # of a rank's part, with padding
    levels: tuple[_Level, ...]  # in the order of `collect`

    @staticmethod
    def of(shard: Shard) -> "MatrixExchange":
        """For a matrix, or a stack of them."""
        shape = shard.spec.shape
        extents, levels = list(shape), []
        for entry in shard.placement.entries.values():
            if not isinstance(entry, Split):
                levels.append(_Level(entry.axis))
            elif (dim := entry.dim - len(shape)) >= -2:
                levels.append(_Level(entry.axis, dim, extents[dim], entry.chunk_length(extents[dim])))
                extents[dim] = levels[-1].chunk
        # A later split divides an earlier one's chunk, so it is undone first. The replicas of data parallelism are the
        # first entry, and go first too: each then sends only the matrices that it will work on.
        ordered = (level for level in [*levels[:1], *reversed(levels[1:])] if level.axis.size > 1)
        return MatrixExchange((shape[-2], shape[-1]), (extents[-2], extents[-1]), tuple(ordered))

    @property
    def ranks(self) -> int:
        """How many share the work."""
        return math.prod(level.axis.size for level in self.levels)

    def collect(self, parts: Tensor) -> Tensor:
        """From this rank's part of n matrices, [n, *part_shape], to its share of them, [n / ranks, *shape]."""
        for level in self.levels:
            parts = level.collect(parts)
        return parts

    def hand_back(self, matrices: Tensor, count: int) -> Tensor:
        """The reverse of `collect`, where that was given `count` parts."""
        counts = [count]
        for level in self.levels:
            counts.append(level.shares(counts[-1])[level.axis.rank])
        for level, before in reversed(list(zip(self.levels, counts, strict=False))):
            matrices = level.hand_back(matrices, before)
        return matrices


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    """With zeros at the end of that dimension."""
    if x.shape[dim] == length:
        return x
    missing = list(x.shape)
    missing[dim] = length - x.shape[dim]
    return torch.cat([x, x.new_zeros(missing)], dim)
