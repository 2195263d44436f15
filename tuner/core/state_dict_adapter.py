"""The form that a model's weights have in its files, where that is not one tensor under each parameter's name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class TensorGroup(NamedTuple):
    """Parameters, and the stored tensors that hold their values. One of the two lists has a single name.

    Several parameters are consecutive rows of one tensor. Several tensors are equal parts of a stack of experts.
    """

    parameters: Sequence[str]
    stored: Sequence[str]
    transposed: bool = False

    def stored_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """The shape of each stored tensor, from the parameters' shapes."""
        return tuple(self.to_stored([torch.empty(tuple(shape), device="meta") for shape in shapes])[0].shape)

    def to_stored(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        whole = tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
        if len(self.stored) > 1:
            return whole.reshape(len(self.stored), -1, *whole.shape[2:]).unbind()
        return [whole.mT if self.transposed else whole]

    def from_stored(self, tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        if len(tensors) > 1:
            return [torch.stack(list(tensors)).view(*shapes[0])]
        whole = tensors[0].mT if self.transposed else tensors[0]
        return [whole] if len(shapes) == 1 else whole.split([shape[0] for shape in shapes])


@dataclass(frozen=True)
class StateDictAdapter:
    """An export takes the form of its source, so that whatever read the one reads the other."""

    groups: Sequence[TensorGroup] = field(default_factory=list)  # a parameter in none is stored under its own name
    kept: Sequence[str] = field(default_factory=list)  # stored tensors that are not trained, such as a vision tower
    in_fp32: Sequence[str] = field(default_factory=list)  # exported in fp32, whatever the weights' type

    def group_of(self, name: str) -> TensorGroup:
        return next((group for group in self.groups if name in group.parameters), TensorGroup([name], [name]))

    def stored_names(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys([*(stored for name in names for stored in self.group_of(name).stored), *self.kept]))

    def to_stored(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Holds a parameter back until the rest of its group has come."""
        held: dict[str, Tensor] = {}
        for name, tensor in tensors:
            group, held[name] = self.group_of(name), tensor
            if all(other in held for other in group.parameters):
                yield from zip(group.stored, group.to_stored([held.pop(n) for n in group.parameters]), strict=True)

    def to_json(self) -> dict[str, list]:
        return {
            "groups": [list(group) for group in self.groups],
            "kept": list(self.kept),
            "in_fp32": list(self.in_fp32),
        }

    @staticmethod
    def from_json(saved: Mapping[str, list]) -> "StateDictAdapter":
        return StateDictAdapter(
            [TensorGroup(*group) for group in saved["groups"]], saved["kept"], saved.get("in_fp32", [])
        )
