"""The table of parameters, and each rank's part of them.

Sharding and padding stop here: loading, checkpoints and exports see true shapes only.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tuner.core.placement import Placement

Initializer = Callable[[Tensor], object]
Fold = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Derived:
    """A parameter that starts as a function of one of the source's, such as its quantised form."""

    source: str
    shape: tuple[int, ...]  # the source's
    function: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ParamSpec:
    """One parameter of the whole model. Every rank holds the same table, whichever parameters it has."""

    name: str  # its Hugging Face name; of tied weights, the first
    shape: tuple[int, ...]  # without padding
    tied_names: tuple[str, ...] = ()
    initializer: Initializer | None = None  # for a parameter that the checkpoint lacks
    derived: Derived | None = None
    saved: bool = True  # false for LoRA's frozen weights, which the source has
    is_buffer: bool = False  # one that the model's files hold: it is in fp32, whole on every rank, and has no gradient
    always_fp32: bool = False  # at every precision, as its module's `fp32_parameters` asks


@dataclass(frozen=True)
class Shard:
    """This rank's part of a parameter: a chunk of the true shape, which may be empty."""

    spec: ParamSpec
    parameter: nn.Parameter
    placement: Placement

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return self.placement.chunk(self.spec.shape)[0]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return self.placement.chunk(self.spec.shape)[1]

    @cached_property
    def owner(self) -> bool:
        """Whether this rank answers for the chunk: in the gradient's norm, in checkpoints and in exports."""
        return self.placement.is_first_replica

    @property
    def chunk(self) -> tuple[slice, ...]:
        """Indexes this part in the whole tensor."""
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True))

    def view(self, tensor: Tensor) -> Tensor:
        """The chunk, as a writable view of the parameter or of its like, such as its gradient or optimizer state."""
        return local(tensor.detach())[tuple(slice(size) for size in self.sizes)]


@dataclass(frozen=True)
class BlockState:
    """Optimizer state of a matrix or a stack, with one value for each `per` columns: scales, or packed codes."""

    values: Tensor  # for a shard's chunk, without padding
    per: int

    @staticmethod
    def zeros(shard: Shard, per: int, dtype: torch.dtype) -> "BlockState":
        *rows, columns = shard.sizes
        return BlockState(torch.zeros(*rows, columns // per, dtype=dtype, device=local(shard.parameter).device), per)


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds. Gradients flow through."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
