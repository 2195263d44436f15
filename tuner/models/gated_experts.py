"""Routed experts that are gated MLPs."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor, nn

from tuner.core.ops.kernels import Kernel
from tuner.core.ops.routed_mlp import routed_mlp
from tuner.core.ops.stacked_experts import StackedExperts
from tuner.core.ops.token_dispatch import Dispatch
from tuner.models.mlp import gated

Activation = Callable[[Tensor, Tensor], Tensor]
"""From the gate's and the up projection's outputs to the down projection's input. Equal settings compare equal."""


@dataclass(frozen=True)
class NamedActivation:
    """One of the MLP's activations."""

    name: str

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return gated(gate, up, self.name)


def _weighted_activation(gate_up: Tensor, weights: Tensor, activation: Activation, interleaved: bool) -> Tensor:
    gate, up = (gate_up[:, 0::2], gate_up[:, 1::2]) if interleaved else gate_up.chunk(2, dim=1)
    return activation(gate, up) * weights[:, None]


class GatedExperts(StackedExperts):
    """The gate has the first half of `gate_up_proj`'s outputs, or with `interleaved` every second one."""

    stack_aliases = MappingProxyType({"gate_up_proj": ("gate_proj", "up_proj")})
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        width: int,
        activation: Activation,
        *,
        bias: bool = False,
        transposed: bool = False,
        interleaved: bool = False,
    ) -> None:
        features = {"gate_up_proj": (hidden_size, 2 * width), "down_proj": (width, hidden_size)}
        super().__init__(num_experts, features, transposed)
        for name, (_, outputs) in features.items():
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.empty(num_experts, outputs)) if bias else None)
        self.activation = activation
        self.interleaved = interleaved
        self.activate = Kernel(_weighted_activation, varying=2)

    def compute(self, x: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        row_weights, up, down = weights.flatten()[dispatch.choices], self.stack("gate_up_proj"), self.stack("down_proj")
        y = routed_mlp(x, row_weights, dispatch, up, self.gate_up_proj_bias, self._activated, down)
        if self.down_proj_bias is None:
            return y
        by_expert = x.new_zeros(len(x), len(dispatch.ends)).index_put((dispatch.tokens, dispatch.experts), row_weights)
        return torch.addmm(y, by_expert, self.down_proj_bias)

    def _activated(self, gate_up: Tensor, row_weights: Tensor) -> Tensor:
        return self.activate(gate_up, row_weights, self.activation, self.interleaved)
