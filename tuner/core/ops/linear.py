"""The matrices of a model. Each declares how it can be split, and does its own part of tensor parallelism."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tuner.core.layer_spec import LARGEST_BLOCK, default_units
from tuner.core.mesh import Axis
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops import collectives
from tuner.core.ops.collectives import reduce_from_group_in_place
from tuner.core.ops.products import products
from tuner.core.params import local

Products = Callable[[Tensor], Sequence[Tensor]]
"""From an input to several projections' products with this rank's weights and adapters: no bias and no collective."""


class WeightFormat:
    """Another way to hold or multiply a projection's weight."""

    plain_product = False  # `product` is an ordinary one, with `matrix`

    def matrix(self, held: Tensor) -> Tensor:
        """The weights that this rank's share of the parameter stands for."""
        return held

    def product(self, x: Tensor, projection: "Projection") -> Tensor:
        """`x`, [tokens, in], times this rank's share of the weight, transposed: [tokens, out]."""
        raise NotImplementedError


class LowRankUpdate(NamedTuple):
    """This rank's share of an adapter, as constants. The weight acts as `gain[:, None] * (weight + scale * b @ a)`."""

    a: Tensor
    b: Tensor
    scale: float
    gain: Tensor | None

    def merged(self, weight: Tensor) -> Tensor:
        """A new matrix."""
        merged = torch.addmm(weight, self.b, self.a, alpha=self.scale)
        return merged if self.gain is None else merged.mul_(self.gain[:, None])

    def added(self, x: Tensor, y: Tensor) -> Tensor:
        """The adapted product, from the input and its product with the weight."""
        y = torch.addmm(y, x @ self.a.T, self.b.T, alpha=self.scale)
        return y if self.gain is None else y.mul_(self.gain)


class Adapter(nn.Module):
    """What a transform trains beside a frozen weight. The export merges it into that weight."""

    def __init__(self, split_dims: dict[str, int]) -> None:
        super().__init__()
        self.split_dims = split_dims  # as a Splittable's

    def fused_products(self, x: Tensor, projections: Sequence["Projection"]) -> Sequence[Tensor] | None:
        """The adapted products of projections that share an input, if it has a faster way than one at a time."""
        return None

    def low_rank_update(self, projection: "Projection") -> LowRankUpdate:
        """In a projection: what it does without dropout. Collective over the projection's TP ranks."""
        raise NotImplementedError

    def in_table(self, table: Tensor, first: int) -> Tensor:
        """In a head: this rank's share of the weight, which starts at token `first`, as the adapter changes it."""
        raise NotImplementedError

    def in_lookup(self, x: Tensor, tokens: Tensor, vocabulary: range) -> Tensor:
        """In an embedding: what this rank looked up in its range of the vocabulary, as the adapter changes it."""
        raise NotImplementedError


class Splittable(nn.Module):
    """A module whose parameters a TP style can shard.

    `style` is the one way to split it. The split dimension is `units` pieces that no rank boundary may cut (an
    attention block's are its KV heads). `split_dims` has that dimension of each parameter; others are replicated.
    """

    weight: nn.Parameter
    adapter: Adapter | None
    sharded_with: tuple[str, int] | None = None  # a rule and a group: a plan shards all of the group's modules or none

    def __init__(self, style: str, units: int, split_dims: dict[str, int]) -> None:
        super().__init__()
        self.style = style
        self.units = units
        self.register_module("adapter", None)
        self._split_dims = split_dims
        self._tp = Axis()
        self._sequence_parallel = False

    @property
    def split_dims(self) -> dict[str, int]:
        adapted = {} if self.adapter is None else self.adapter.split_dims
        return self._split_dims | {f"adapter.{key}": dim for key, dim in adapted.items()}

    def split_over(self, tp: Axis, sequence_parallel: bool) -> None:
        self._tp, self._sequence_parallel = tp, sequence_parallel

    @property
    def tp(self) -> Axis:
        return self._tp

    @property
    def first_index(self) -> int:
        """Where this rank's share starts along the split dimension."""
        return self._tp.rank * local(self.weight.detach()).shape[self.split_dims["weight"]]

    def enter(self, x: Tensor) -> Tensor:
        """From hidden states, whose tokens sequence parallelism splits, to the whole input, [tokens, features]."""
        return (collectives.gather_from_group if self._sequence_parallel else collectives.copy_to_group)(x, self._tp)

    def leave(self, x: Tensor) -> Tensor:
        """From this rank's term of the output, [tokens, features], to the summed hidden states."""
        return (collectives.reduce_scatter_to_group if self._sequence_parallel else collectives.reduce_from_group)(
            x, self._tp
        )


class Projection(Splittable):
    """A linear map of [tokens, features]. A `rowwise` one returns its whole output, a `colwise` one a rank's share.

    No plan splits one whose style is `replicate`. With `is_bare_weight`, transformers has a parameter and no linear
    layer in its place, as for most routers: nothing quantises it, and peft adapts it by the parameter's name.

    Transforms fill its two slots, and never wrap or rename it. `adapter(x, y, projection, inputs)` gets this rank's
    input and its product with the weight, and returns the product to go on with.
    """

    is_bare_weight = False

    def __init__(
        self, in_features: int, out_features: int, *, style: str, bias: bool = False, units: int | None = None
    ) -> None:
        rowwise = style == "rowwise"
        split_dims = {"weight": 1} if rowwise else {"weight": 0, "bias": 0}
        super().__init__(style, units or default_units(in_features if rowwise else out_features), split_dims)
        self.in_features = in_features
        self.out_features = out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self._format: WeightFormat | None = None
        self._frozen: Callable[[tuple[Projection, ...]], Products | None] | None = None

    def use_format(self, weight_format: WeightFormat) -> None:
        self._format = weight_format

    def freeze(self, prepared: Callable[[tuple["Projection", ...]], Products | None] | None) -> None:
        """For `frozen_weights`: what gives the products of the projections that this one is the first of."""
        self._frozen = prepared

    def product(self, x: Tensor) -> Tensor:
        """With this rank's share of the weight alone: no adapter, bias or collective."""
        return products(x, self.weight)[0] if self._format is None else self._format.product(x, self)

    def matrix_reader(self) -> Callable[[], Tensor]:
        """Gives this rank's share of the weight as a plain matrix, now or in the backward pass, and keeps no copy."""
        return partial((self._format or WeightFormat()).matrix, local(self.weight))

    @property
    def has_format(self) -> bool:
        return self._format is not None

    @property
    def has_plain_product(self) -> bool:
        return self._format is None or self._format.plain_product

    @property
    def is_frozen_matrix(self) -> bool:
        return not self.weight.requires_grad and self.has_plain_product

    @property
    def local_rows(self) -> int:
        return self.out_features if self.style == "rowwise" else self._local_width

    @property
    def _local_width(self) -> int:
        """This rank's share of the split dimension, padding included, however the weight is held."""
        width = self.in_features if self.style == "rowwise" else self.out_features
        return width // self.units * -(-self.units // self._tp.size)

    @property
    def first_index(self) -> int:
        return self._tp.rank * self._local_width

    def forward(self, x: Tensor, inputs: ModelInputs | None = None) -> Tensor:
        """From [tokens, in_features] to [tokens, out_features]. On the side that TP splits, this rank's share."""
        return _project(x, inputs, (self,))[0]

    @property
    def column_block(self) -> int:
        """A run of input features that no layout cuts, so that a scale for each run is the same on all of them."""
        return math.gcd(LARGEST_BLOCK, self.in_features // (self.units if self.style == "rowwise" else 1))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, style={self.style}, bias={self.bias is not None}"


def is_in_adapter(model: nn.Module, name: str) -> bool:
    """Whether a module or parameter is an adapter, or belongs to one."""
    owner, found, _ = f"{name}.".partition(".adapter.")
    return bool(found) and isinstance(getattr(model.get_submodule(owner), "adapter", None), Adapter)


def project_together(x: Tensor, inputs: ModelInputs, *projections: nn.Module) -> tuple[Tensor, ...]:
    """Apply colwise projections to one input, with one collective for all of them, unless a recipe has changed one."""
    if all(
        type(p) is Projection and not (p._forward_hooks or p._forward_pre_hooks or "forward" in vars(p))
        for p in projections
    ):
        return _project(x, inputs, projections)  # type: ignore[arg-type]
    return tuple(apply_projection(p, x, inputs) for p in projections)


def apply_projection(projection: nn.Module, x: Tensor, inputs: ModelInputs) -> Tensor:
    """A recipe may have put a module of its own in a projection's place, and that takes no `ModelInputs`."""
    return projection(x, inputs) if type(projection).forward is Projection.forward else projection(x)


def _project(x: Tensor, inputs: ModelInputs | None, projections: tuple[Projection, ...]) -> tuple[Tensor, ...]:
    first = projections[0]
    outputs: Sequence[Tensor]
    if first.style == "rowwise":
        sum_terms = first.leave if first._sequence_parallel else partial(reduce_from_group_in_place, axis=first.tp)
        outputs = [sum_terms(y) for y in _local_products(x, inputs, projections)]
    elif first.tp.size > 1 and not first._sequence_parallel and all(map(_is_plain, projections)):
        outputs = products(x, *(p.weight for p in projections), copied_to=first.tp)
    else:
        outputs = _local_products(first.enter(x), inputs, projections)
    return tuple(y if p.bias is None else y + local(p.bias) for p, y in zip(projections, outputs, strict=True))


def _is_plain(projection: Projection) -> bool:
    return projection.adapter is None and projection._format is None and projection._frozen is None


def _local_products(x: Tensor, inputs: ModelInputs | None, projections: tuple[Projection, ...]) -> Sequence[Tensor]:
    """With this rank's shares of the weights and adapters: no bias and no collective."""
    if projections[0]._frozen and (prepared := projections[0]._frozen(projections)):
        return prepared(x)
    adapter = next((p.adapter for p in projections if p.adapter is not None), None)
    adapted = None if adapter is None else adapter.fused_products(x, projections)
    return adapted or _products_in_turn(x, inputs, projections)


def _products_in_turn(x: Tensor, inputs: ModelInputs | None, projections: tuple[Projection, ...]) -> list[Tensor]:
    plain = [p.weight for p in projections if p._format is None]
    plain_products = iter(products(x, *plain) if plain else ())
    outputs = []
    for projection in projections:
        y = next(plain_products) if projection._format is None else projection._format.product(x, projection)
        outputs.append(y if projection.adapter is None else projection.adapter(x, y, projection, inputs))
    return outputs
