"""A layer's experts, as stacks of matrices under transformers' names and in its shapes.

Ranks share them out by whole experts. TP ranks have the same tokens, so each computes its experts' term and they sum
the terms. Expert-parallel ranks have other tokens, so they send each token to the rank of its expert.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from tuner.core.layer_spec import LARGEST_BLOCK
from tuner.core.mesh import Axis
from tuner.core.ops.collectives import all_gather
from tuner.core.ops.linear import Adapter, Splittable, WeightFormat
from tuner.core.ops.routed_mlp import LowRank, Stack
from tuner.core.ops.token_dispatch import Dispatch, Exchange


class ExpertAdapter(Adapter):
    """What a transform trains beside frozen experts. Each of its parameters has the experts as its first dimension."""

    def low_rank(self, stack: str) -> LowRank | None:
        raise NotImplementedError


class StackedExperts(Splittable):
    """Each stack is a parameter, [experts, out, in], or [experts, in, out] if `transposed`. Subclasses compute."""

    adapter: ExpertAdapter | None
    stack_aliases: ClassVar[Mapping[str, Sequence[str]]] = {}  # by stack, the names of the projections that it joins

    def __init__(self, num_experts: int, features: Mapping[str, tuple[int, int]], transposed: bool) -> None:
        """`features` has each stack's inputs and outputs, by the name of its parameter."""
        super().__init__("experts", num_experts, {})
        self.num_experts = num_experts
        self.features = features
        self.transposed = transposed
        for name, (inputs, outputs) in features.items():
            shape = (inputs, outputs) if transposed else (outputs, inputs)
            self.register_parameter(name, nn.Parameter(torch.empty(num_experts, *shape)))
        self._formats: dict[str, WeightFormat] = {}
        self._ep = Axis()
        self._frozen: Callable[[str, Stack], Stack] | None = None

    def use_format(self, stack: str, weight_format: WeightFormat) -> None:
        """The parameter then holds each expert's rows in that format, and is not transposed."""
        self._formats[stack] = weight_format

    def has_format(self, stack: str) -> bool:
        return stack in self._formats

    def freeze(self, prepared: Callable[[str, Stack], Stack] | None) -> None:
        """For `frozen_weights`: what gives the stack to use in place of a named one."""
        self._frozen = prepared

    def exchange_over(self, ep: Axis) -> None:
        self._ep = ep

    def column_block(self, stack: str) -> int:
        """As a projection's. No layout cuts an expert's rows."""
        return math.gcd(LARGEST_BLOCK, self.features[stack][0])

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts, like `x`. `chosen` and `weights` are [tokens, top_k]."""
        x, weights = self.enter(x), self.enter(weights.to(x.dtype))
        if self._sequence_parallel:
            chosen = all_gather(chosen, self._tp)
        first = self._tp.rank * self._tp_share
        dispatch = Dispatch(chosen, range(first, first + self._tp_share), self.num_experts)
        compute = self.compute if self._ep.size == 1 else self._compute_on_ranks
        return self.leave(compute(x, weights, dispatch))

    def serve(self, dtype: torch.dtype, device: torch.device) -> None:
        """Compute for the other expert-parallel ranks, in a pass for which this rank has no tokens."""
        hidden_size, _ = next(iter(self.features.values()))
        x, share = torch.empty(0, hidden_size, dtype=dtype, device=device), self._tp_share
        chosen = torch.empty(0, 1, dtype=torch.int64, device=device)
        self._compute_on_ranks(x, x.new_empty(0, 1), Dispatch(chosen, range(share), share))

    @property
    def _tp_share(self) -> int:
        """How many experts a TP rank answers for, padding included."""
        return -(-self.num_experts // self._tp.size)

    def _compute_on_ranks(self, x: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        held = -(-self._tp_share // self._ep.size)
        exchange = Exchange(dispatch, self._ep, held, most_from_a_rank=len(x) * min(weights.shape[1], held))
        rows, row_weights = exchange.send(dispatch.to_rows(x)), exchange.send(weights.flatten()[dispatch.choices])
        results = self.compute(rows, row_weights, Dispatch(exchange.experts[:, None], range(held), held))
        return dispatch.to_tokens(exchange.send_back(results))

    def compute(self, x: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        """This rank's experts' term of each token's weighted sum, like `x`. `weights` is [tokens, top_k]."""
        raise NotImplementedError

    def stack(self, name: str) -> Stack:
        """This rank's part of one, in its format and with its adapter."""
        held, weight_format = getattr(self, name), self._formats.get(name)

        def read(experts: int | slice) -> Tensor:
            part = held.detach()[experts]
            if weight_format is None:
                return part.mT if self.transposed else part
            return weight_format.matrix(part.flatten(0, -2)).unflatten(0, part.shape[:-1])

        low_rank = None if self.adapter is None else self.adapter.low_rank(name)
        stack = Stack(held, read, self.features[name], self.transposed, low_rank)
        return self._frozen(name, stack) if self._frozen else stack

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {dict(self.features)}"
