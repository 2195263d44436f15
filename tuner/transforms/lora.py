"""A low-rank adapter in a projection's slot: the weight acts as `weight + scale * b @ a`.

DoRA then gives each row of that sum a trained length.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuner.config.schema.transforms import LoraConfig
from tuner.core.dropout import Dropout
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.collectives import reduce_from_group
from tuner.core.ops.linear import Adapter, LowRankUpdate, Projection
from tuner.core.ops.matmul import add_product, multiply
from tuner.core.params import local

SHORTEST_ROW = 1e-12  # a row of padding has length 0, and must get the gain 0


class Lora(Adapter):
    """TP splits the factor that lies along the split dimension, so a plain adapter adds no collective.

    Where transformers has one matrix for several projections, the first of them `leads`: all use its `a`.
    """

    def __init__(self, projection: Projection, lora: LoraConfig, leader: "Lora | None" = None) -> None:
        super().__init__({"a": 1} if projection.style == "rowwise" else {"b": 0, "magnitude": 0})
        self.a = None if leader else _parameter(lora.rank, projection.in_features)
        self.b = _parameter(projection.out_features, lora.rank)
        self.magnitude = _parameter(projection.out_features) if lora.use_dora else None
        self.dropout = Dropout(lora.dropout)
        self.scale = lora.scale
        self._leaders = (leader,) if leader else ()  # in a tuple, so that it is no child module

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        """This rank's shares of `a` and `b`."""
        assert self._leader.a is not None
        return local(self._leader.a), local(self.b)

    def forward(self, x: Tensor, y: Tensor, projection: Projection, inputs: ModelInputs) -> Tensor:
        a, b = self.factors
        dropped = self._leader.dropout(x, inputs, projection.first_index if projection.style == "rowwise" else 0)
        if self.magnitude is None or dropped is x:
            return self._lengthened(torch.addmm(y, dropped @ a.T, b.T, alpha=self.scale), projection)
        # As in peft: all that DoRA changes sees the dropped input, and the frozen weight alone the whole one.
        frozen = projection.product(dropped)
        return y - frozen + self._lengthened(torch.addmm(frozen, dropped @ a.T, b.T, alpha=self.scale), projection)

    def fused_products(self, x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor] | None:
        if (self.training and self.dropout.p) or not all(p.is_frozen_matrix for p in projections):
            return None
        factors = [p.adapter.factors if isinstance(p.adapter, Lora) else (None, None) for p in projections]
        parts = [_Adapted(p.matrix_reader(), a, b) for p, (a, b) in zip(projections, factors, strict=True)]
        a, bs = torch.cat([a for a, _ in factors if a is not None]), [b for _, b in factors]
        *outputs, low = _AdaptedProducts.apply(x, parts, [p.local_rows for p in projections], self.scale, a, *bs)
        # Filled only now: a checkpoint's second pass ends once the last input is saved, and so skips the last product.
        with torch.no_grad():
            for part, own, output in zip(parts, _split_ranks(low, bs), outputs, strict=True):
                if part.b is None or _merging_is_faster(x, output.shape[1] * x.shape[1], output.numel()):
                    multiply(x, part.matrix(self.scale, merged=True).T, out=output.detach())
                else:
                    add_product(multiply(own, part.b.T, out=output.detach()), x, part.weight().T)
        return [
            p.adapter._lengthened(y, p) if isinstance(p.adapter, Lora) else y
            for p, y in zip(projections, outputs, strict=True)
        ]

    def low_rank_update(self, projection: Projection) -> LowRankUpdate:
        a, b = self.factors
        return LowRankUpdate(a, b, self.scale, self._gain(projection, b.dtype))

    @property
    def _leader(self) -> "Lora":
        return self._leaders[0] if self._leaders else self

    def _lengthened(self, y: Tensor, projection: Projection) -> Tensor:
        gain = self._gain(projection, y.dtype)
        return y if gain is None else y * gain

    def _gain(self, projection: Projection, dtype: torch.dtype) -> Tensor | None:
        """DoRA's factor for each row."""
        return None if self.magnitude is None else (local(self.magnitude) / self._row_lengths(projection)).to(dtype)

    @torch.no_grad()
    def _row_lengths(self, projection: Projection) -> Tensor:
        """Of the adapted weight, which is never formed. DoRA treats them as constants."""
        weight, (a, b) = projection.matrix_reader()(), self.factors
        up = b.float() * self.scale
        cross = 2 * (weight @ a.T).float() + up @ (a.float() @ a.float().T)
        squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square() + (cross * up).sum(1)
        if projection.style == "rowwise":
            squares = reduce_from_group(squares, projection.tp)
        return squares.clamp(min=SHORTEST_ROW**2).sqrt()


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


class _Adapted(NamedTuple):
    """One of several projections of an input: its frozen weight, and its factors, unless it has no adapter."""

    weight: Callable[[], Tensor]
    a: Tensor | None
    b: Tensor | None

    def matrix(self, scale: float, merged: bool) -> Tensor:
        if not merged or self.a is None or self.b is None:
            return self.weight()
        return multiply(self.b, self.a * scale).add_(self.weight())


def _merging_is_faster(x: Tensor, weight_values: int, result_values: int) -> bool:
    """Whether to add `b @ a` to a copy of the weight, or a thin product to the result: the smaller is the faster.

    In bf16 the sum would round a small adapter away.
    """
    return x.dtype == torch.float32 and weight_values <= result_values


class _AdaptedProducts(torch.autograd.Function):
    """Room for several adapted products with one input, which the caller fills; and their gradients.

    A thin product is bound by memory and a wide one by arithmetic. So the thin ones read the input once for all.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, parts: list[_Adapted], widths: list[int], scale: float, a: Tensor, *bs: Tensor | None
    ) -> tuple[Tensor, ...]:
        """The last result is no product: it is `x` in the adapters' ranks, scaled, [tokens, their sum]."""
        low = multiply(x, a.T).mul_(scale)
        ctx.save_for_backward(x, low, a)
        ctx.mark_non_differentiable(low)
        ctx.parts, ctx.scale, ctx.bs = parts, scale, bs
        return *(x.new_empty(len(x), width) for width in widths), low

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, low, a = ctx.saved_tensors
        grads = grads[:-1]
        grad_bs = [
            None if b is None else multiply(own.T.contiguous(), grad).T  # far faster on CPU than grad.T @ own
            for grad, b, own in zip(grads, ctx.bs, _split_ranks(low, ctx.bs), strict=True)
        ]
        grad_low = torch.cat([multiply(b.T, grad.T) for grad, b in zip(grads, ctx.bs, strict=True) if b is not None])
        grad_low.mul_(ctx.scale)  # [sum of ranks, tokens]
        grad_x = None
        if ctx.needs_input_grad[0]:
            merged = _merging_is_faster(x, sum(grad.shape[1] for grad in grads) * x.shape[1], x.numel())
            grad_x = torch.empty_like(x) if merged else multiply(grad_low.T, a)
            for number, (grad, part) in enumerate(zip(grads, ctx.parts, strict=True)):
                add_product(grad_x, grad, part.matrix(ctx.scale, merged), overwrite=merged and number == 0)
        return grad_x, None, None, None, multiply(grad_low, x), *grad_bs


def _split_ranks(low: Tensor, bs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    return low.split([0 if b is None else b.shape[1] for b in bs], dim=1)
