"""The matrices of a model. Each declares how it can be split, and does its own part of tensor parallelism."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tuner.core.layer_spec import LARGEST_BLOCK, default_units
from tuner.core.mesh import Axis
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops import collectives
from tuner.core.ops.matmul import add_product, multiply
from tuner.core.params import local


class WeightFormat:
    """Another way to hold or multiply a projection's weight."""

    plain_product = False  # `product` is an ordinary one, with `matrix`

    def matrix(self, held: Tensor) -> Tensor:
        """The weights that this rank's share of the parameter stands for."""
        return held

    def product(self, x: Tensor, projection: "Projection") -> Tensor:
        """`x` times this rank's share of the weight, transposed."""
        raise NotImplementedError


class Adapter(nn.Module):
    """What a transform trains beside a frozen weight. The export merges it into that weight."""

    def __init__(self, axes: dict[str, int]) -> None:
        super().__init__()
        self.axes = axes  # as a Splittable's

    def shortcut(self, x: Tensor, projections: Sequence["Projection"]) -> Sequence[Tensor] | None:
        """The adapted products of projections that share an input, if it has a faster way than one at a time."""
        return None

    def in_table(self, table: Tensor, first: int) -> Tensor:
        """In a head: this rank's share of the weight, which starts at token `first`, as the adapter changes it."""
        raise NotImplementedError

    def in_lookup(self, x: Tensor, tokens: Tensor, vocabulary: range) -> Tensor:
        """In an embedding: what this rank looked up in its range of the vocabulary, as the adapter changes it."""
        raise NotImplementedError


class Splittable(nn.Module):
    """A module whose parameters a TP style can shard.

    `style` is the one way to split it. The split dimension is `units` pieces that no rank boundary may cut (an
    attention block's are its KV heads). `axes` names that dimension in each parameter; the others are replicated.
    """

    weight: nn.Parameter
    adapter: Adapter | None

    def __init__(self, style: str, units: int, axes: dict[str, int]) -> None:
        super().__init__()
        self.style = style
        self.units = units
        self.register_module("adapter", None)
        self._axes = axes
        self._tp = Axis()
        self._sequence_parallel = False

    @property
    def axes(self) -> dict[str, int]:
        adapted = {} if self.adapter is None else self.adapter.axes
        return self._axes | {f"adapter.{key}": axis for key, axis in adapted.items()}

    def split_over(self, tp: Axis, sequence_parallel: bool) -> None:
        self._tp, self._sequence_parallel = tp, sequence_parallel

    @property
    def tp(self) -> Axis:
        return self._tp

    @property
    def first_index(self) -> int:
        """Where this rank's share starts along the split dimension."""
        return self._tp.rank * local(self.weight.detach()).shape[self.axes["weight"]]

    def enter(self, x: Tensor) -> Tensor:
        """From the layout between blocks to the input of this rank's share."""
        return (collectives.gather_from_group if self._sequence_parallel else collectives.copy_to_group)(x, self._tp)

    def leave(self, x: Tensor) -> Tensor:
        """From this rank's term of the output to the layout between blocks."""
        return (collectives.reduce_scatter_to_group if self._sequence_parallel else collectives.reduce_from_group)(
            x, self._tp
        )


class Projection(Splittable):
    """A linear map of [tokens, features]. A `rowwise` one returns its whole output, a `colwise` one a rank's share.

    Transforms fill its two slots, and never wrap or rename it. `adapter(x, y, projection, feed)` gets this rank's
    input and its product with the weight, and returns the product to go on with.
    """

    def __init__(
        self, in_features: int, out_features: int, *, style: str, bias: bool = False, units: int | None = None
    ) -> None:
        rowwise = style == "rowwise"
        axes = {"weight": 1} if rowwise else {"weight": 0, "bias": 0}
        super().__init__(style, units or default_units(in_features if rowwise else out_features), axes)
        self.in_features = in_features
        self.out_features = out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self._format: WeightFormat | None = None

    def use_format(self, weight_format: WeightFormat) -> None:
        self._format = weight_format

    def product(self, x: Tensor) -> Tensor:
        """With this rank's share of the weight alone: no adapter, bias or collective."""
        return products(x, self.weight)[0] if self._format is None else self._format.product(x, self)

    def matrix_reader(self) -> Callable[[], Tensor]:
        """Gives this rank's share of the weight as a plain matrix, now or in the backward pass, and keeps no copy."""
        return partial((self._format or WeightFormat()).matrix, local(self.weight))

    @property
    def is_frozen_matrix(self) -> bool:
        return not self.weight.requires_grad and (self._format is None or self._format.plain_product)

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


def products(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """`x` times this rank's share of each weight, transposed."""
    outputs = _Products.apply(x, *weights)
    # Filled only now: a checkpoint's second pass ends once the last input is saved, and so skips the last product.
    with torch.no_grad():
        for weight, output in zip(weights, outputs, strict=True):
            multiply(x, local(weight).T, out=output.detach())
    return outputs


def _project(x: Tensor, inputs: ModelInputs | None, projections: tuple[Projection, ...]) -> tuple[Tensor, ...]:
    rowwise = projections[0].style == "rowwise"
    x = x if rowwise else projections[0].enter(x)
    adapter = next((p.adapter for p in projections if p.adapter is not None), None)
    adapted = None if adapter is None else adapter.shortcut(x, projections)
    outputs = []
    for projection, y in zip(projections, adapted or _products_in_turn(x, inputs, projections), strict=True):
        y = projection.leave(y) if rowwise else y
        outputs.append(y if projection.bias is None else y + local(projection.bias))
    return tuple(outputs)


def _products_in_turn(x: Tensor, inputs: ModelInputs | None, projections: tuple[Projection, ...]) -> list[Tensor]:
    plain = [p.weight for p in projections if p._format is None]
    plain_products = iter(products(x, *plain) if plain else ())
    outputs = []
    for projection in projections:
        y = next(plain_products) if projection._format is None else projection._format.product(x, projection)
        outputs.append(y if projection.adapter is None else projection.adapter(x, y, projection, inputs))
    return outputs


class Embedding(Splittable):
    """Token embeddings. Under the `vocab` style each rank holds a range of the vocabulary."""

    def __init__(self, vocab_size: int, features: int) -> None:
        super().__init__("vocab", vocab_size, {"weight": 0})
        self.weight = nn.Parameter(torch.empty(vocab_size, features))

    def forward(self, tokens: Tensor) -> Tensor:
        own = range(self.first_index, self.first_index + len(local(self.weight.detach())))
        if self._tp.size == 1:
            x = self._look_up(tokens)
        else:
            elsewhere = (tokens < own.start) | (tokens >= own.stop)
            x = self._look_up((tokens - own.start).masked_fill(elsewhere, 0)).masked_fill(elsewhere[:, None], 0)
        return self.leave(x if self.adapter is None else self.adapter.in_lookup(x, tokens, own))

    def _look_up(self, index: Tensor) -> Tensor:
        # On CUDA a dense gradient costs little, and index_add_ would sum in bf16 in no fixed order.
        return nn.functional.embedding(index, local(self.weight)) if index.is_cuda else _Rows.apply(self.weight, index)


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """The gradient that earlier micro-batches left. Adding to it in place spares a weight-sized temporary."""
    return local(weight.grad) if weight.is_leaf and weight.grad is not None else None


def laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return gradient
    return DTensor.from_local(
        gradient, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.weights = weights
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None)
        return tuple(x.new_empty(len(x), len(local(weight))) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad_x: Tensor | None = None
        grad_weights: list[Tensor | None] = []
        for weight, grad, needed in zip(ctx.weights, grads, ctx.needs_input_grad[1:], strict=True):
            if ctx.needs_input_grad[0]:
                grad_x = multiply(grad, local(weight)) if grad_x is None else add_product(grad_x, grad, local(weight))
            so_far = gradient_so_far(weight) if needed else None
            if so_far is not None:
                add_product(so_far, grad.T, x)
            grad_weights.append(laid_out_like(weight, multiply(grad.T, x)) if needed and so_far is None else None)
        return grad_x, *grad_weights


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, index: Tensor) -> Tensor:
        ctx.weight, ctx.index = weight, index
        return local(weight).index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:  # type: ignore[override]
        if (so_far := gradient_so_far(ctx.weight)) is not None:
            so_far.index_add_(0, ctx.index, grad)
            return None, None
        return laid_out_like(ctx.weight, torch.zeros_like(local(ctx.weight)).index_add_(0, ctx.index, grad)), None
