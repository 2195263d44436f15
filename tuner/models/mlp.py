"""The gated MLP: the feed-forward of dense models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tuner.core.layer_spec import Feature, FeedForwardSpec, LinearSpec, Shrinker
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection, apply_projection, project_together
from tuner.models.hf_config import NotNative

ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu")


@dataclass(frozen=True, kw_only=True)
class MLPSpec(FeedForwardSpec):
    kind = "MLP"
    module_name = "mlp"
    features = frozenset(Feature)

    intermediate_size: int
    activation: str = "silu"
    bias: bool = False

    def build(self) -> nn.Module:
        return MLP(self)

    @property
    def linears(self) -> Mapping[str, LinearSpec]:
        widening = LinearSpec(self.hidden_size, self.intermediate_size, "colwise", self.bias)
        narrowing = LinearSpec(self.intermediate_size, self.hidden_size, "rowwise", self.bias)
        return {"gate_proj": widening, "up_proj": widening, "down_proj": narrowing}

    def activation_values(self, cp: int) -> float:
        return 3.5 * self.intermediate_size

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"MLP width": self.intermediate_size}

    def shrunk_config(self, config: Mapping[str, Any], shrinker: Shrinker) -> Mapping[str, Any]:
        return {"intermediate_size": shrinker.width(self.intermediate_size, at_least=80)}

    def check(self, refuse: Callable[[str], Exception]) -> None:
        if self.activation not in ACTIVATIONS:
            raise NotNative(f"the activation {self.activation!r}")


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    match activation:
        case "silu" | "swish":
            return nn.functional.silu(gate) * up
        case "relu":
            return gate.relu() * up
    return nn.functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's: both inputs are bounded, and the up projection's output is centred on 1."""

    gain: float  # inside the sigmoid
    limit: float

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * (self.gain * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)


class MLP(nn.Module):
    gate_proj: Projection
    up_proj: Projection
    down_proj: Projection

    def __init__(self, spec: MLPSpec) -> None:
        super().__init__()
        for name, linear in spec.linears.items():
            self.add_module(name, Projection(**linear._asdict()))
        self.activation = spec.activation
        self.gated = Kernel(gated, varying=2)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        """From and to [tokens, hidden size]."""
        gate, up = project_together(x, inputs, self.gate_proj, self.up_proj)  # each [tokens, this rank's width]
        return apply_projection(self.down_proj, self.gated(gate, up, self.activation), inputs)
