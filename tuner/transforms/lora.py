"""A low-rank adapter in a projection's slot: the weight acts as `weight + scale * b @ a`.

DoRA then gives each row of that sum a trained length.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tuner.config.schema.transforms import LoraConfig
from tuner.core.dropout import Dropout
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.collectives import reduce_from_group
from tuner.core.ops.linear import Adapter, Projection
from tuner.core.ops.matmul import add_product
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
        weights, bs = [p.matrix_reader() for p in projections], [b for _, b in factors]
        a = torch.cat([a for a, _ in factors if a is not None])
        outputs = _AdaptedProducts.apply(x, weights, [p.local_rows for p in projections], self.scale, a, *bs)
        # Added only now: a checkpoint's second pass ends once the last input is saved, and so skips the last product.
        with torch.no_grad():
            for weight, b, output in zip(weights, bs, outputs, strict=True):
                add_product(output.detach(), x, weight().T, overwrite=b is None)
        return [
            p.adapter._lengthened(y, p) if isinstance(p.adapter, Lora) else y
            for p, y in zip(projections, outputs, strict=True)
        ]

    @property
    def _leader(self) -> "Lora":
        return self._leaders[0] if self._leaders else self

    def _lengthened(self, y: Tensor, projection: Projection) -> Tensor:
        if self.magnitude is None:
            return y
        return y * (local(self.magnitude) / self._row_lengths(projection)).to(y.dtype)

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


class _AdaptedProducts(torch.autograd.Function):
    """The adapters' terms of several products with one input, and the gradients of the whole products.

    A thin product is bound by memory and a wide one by arithmetic. So the thin ones read the input once for all, and
    only write their results, to which the wide ones add at no cost.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: list[Callable[[], Tensor]],
        widths: list[int],
        scale: float,
        a: Tensor,
        *bs: Tensor | None,
    ) -> tuple[Tensor, ...]:
        low = (x @ a.T).mul_(scale)
        ctx.save_for_backward(x, low, a)
        ctx.weights, ctx.scale, ctx.bs = weights, scale, bs
        return tuple(
            x.new_empty(len(x), width) if b is None else part @ b.T
            for width, b, part in zip(widths, bs, _parts(low, bs), strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, low, a = ctx.saved_tensors
        grad_bs = [
            None if b is None else (part.T @ grad).T  # three times as fast on CPU as grad.T @ part
            for grad, b, part in zip(grads, ctx.bs, _parts(low, ctx.bs), strict=True)
        ]
        grad_low = torch.cat([grad @ b for grad, b in zip(grads, ctx.bs, strict=True) if b is not None], dim=1)
        grad_low.mul_(ctx.scale)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = grad_low @ a
            for grad, weight in zip(grads, ctx.weights, strict=True):
                add_product(grad_x, grad, weight())
        return grad_x, None, None, None, grad_low.T @ x, *grad_bs


def _parts(low: Tensor, bs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    return low.split([0 if b is None else b.shape[1] for b in bs], dim=1)
