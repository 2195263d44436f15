"""Where a parameter's values are: along each mesh axis, either split into chunks or replicated.

Each kind of parallelism declares its own entry. A rank's chunk, which rank answers for it, and the reductions that its
gradient needs all follow from the entries.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tuner.core.mesh import Axis


@dataclass(frozen=True)
class Split:
    """The ranks of `axis` hold consecutive chunks of one dimension. The last chunks may be short or empty."""

    axis: Axis
    dim: int
    units: int | None = None  # equal pieces of the dimension, which no chunk cuts. None: single indices

    def chunk_length(self, extent: int) -> int:
        """Of a full chunk, where the dimension has the length `extent`."""
        units = self.units or extent
        return extent // units * -(-units // self.axis.size) if extent else 0


class Reduction(Enum):
    """What the ranks that hold the same values must do with their gradients after the last backward pass."""

    SUM = auto()  # each has one term
    MEAN = auto()  # each has the whole gradient, but CUDA's kernels may differ in the last bits


@dataclass(frozen=True)
class Replicate:
    """The ranks of `axis` hold the same values."""

    axis: Axis
    reduction: Reduction


@dataclass(frozen=True)
class Placement:
    """A parameter's entries, by the name of their mesh axis. A later split divides the chunk of an earlier one."""

    entries: Mapping[str, Split | Replicate]

    def along(self, axis_name: str, entry: Split | Replicate) -> "Placement":
        """A copy with that entry. One that replaces another keeps its place in the order."""
        return Placement({**self.entries, axis_name: entry})

    @property
    def is_first_replica(self) -> bool:
        """Among the ranks that hold the same chunk, true on exactly one."""
        return all(entry.axis.rank == 0 for entry in self.entries.values() if isinstance(entry, Replicate))

    def chunk(self, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The offsets and sizes of this rank's values within the true `shape`, without padding."""
        starts, stops = [0] * len(shape), list(shape)
        extents = list(shape)  # with padding, which is what the next split divides
        for split in (entry for entry in self.entries.values() if isinstance(entry, Split)):
            dim = split.dim
            extents[dim] = split.chunk_length(extents[dim])
            starts[dim] = min(starts[dim] + split.axis.rank * extents[dim], stops[dim])
            stops[dim] = min(starts[dim] + extents[dim], stops[dim])
        return tuple(starts), tuple(stop - start for start, stop in zip(starts, stops, strict=True))
