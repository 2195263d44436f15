"""The mixture of experts: a feed-forward with a router, stacked experts, and perhaps an expert for all tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tuner.core.layer_spec import Feature, FeedForwardSpec, LinearSpec, Routing, Shrinker
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.linear import Projection, apply_projection
from tuner.models.gated_experts import Activation, GatedExperts, NamedActivation
from tuner.models.hf_config import HFConfig, NotNative
from tuner.models.mlp import ACTIVATIONS, MLPSpec
from tuner.models.router import Router, RouterSpec

# The keys under which families state each size.
_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts")


@dataclass(frozen=True, kw_only=True)
class SharedExpertSpec:
    """An MLP that every token passes through, beside its routed experts."""

    mlp: MLPSpec
    module_name: str = "shared_experts"
    gate_name: str | None = None  # a projection to one value, whose sigmoid scales the MLP's output
    width_key: str | None = None  # in config.json, unless its width follows from the routed experts'


@dataclass(frozen=True, kw_only=True)
class MoESpec(FeedForwardSpec):
    kind = "mixture-of-experts"
    features = frozenset(Feature)

    router: RouterSpec
    intermediate_size: int  # of each routed expert
    width_key: str = "moe_intermediate_size"  # which states that in config.json
    activation: Activation = NamedActivation("silu")  # noqa: RUF009
    bias: bool = False
    transposed: bool = False  # as GatedExperts has these two
    interleaved: bool = False
    shared: SharedExpertSpec | None = None
    module_name: str = "mlp"  # type: ignore[misc]
    router_name: str = "gate"
    # What published files call the module, and an expert's gate, up and down projection where they hold each apart.
    stored_module_name: str | None = None
    stored_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stored_renamings: tuple[tuple[str, str], ...] = ()  # other names in those files, by parameter name in the module

    def build(self) -> nn.Module:
        return MoE(self)

    def build_experts(self) -> GatedExperts:
        return GatedExperts(
            self.router.num_experts,
            self.hidden_size,
            self.intermediate_size,
            self.activation,
            bias=self.bias,
            transposed=self.transposed,
            interleaved=self.interleaved,
        )

    @property
    def routing(self) -> Routing:
        router = self.router
        return Routing(
            num_experts=router.num_experts,
            top_k=router.top_k,
            expert_parameters=router.num_experts * 3 * self.hidden_size * self.intermediate_size,
            router_module=f"{self.module_name}.{self.router_name}",
            has_selection_bias=router.selection_bias,
            aux_loss_coef=router.aux_loss_coef,
        )

    @property
    def linears(self) -> Mapping[str, LinearSpec]:
        """Those of the shared expert."""
        if self.shared is None:
            return {}
        return {f"{self.shared.module_name}.{name}": linear for name, linear in self.shared.mlp.linears.items()}

    @property
    def lora_targets(self) -> Sequence[LinearSpec]:
        gate_up = LinearSpec(self.hidden_size, 2 * self.intermediate_size, "experts")
        down = LinearSpec(self.intermediate_size, self.hidden_size, "experts")
        return [*self.linears.values(), *[gate_up, down] * self.router.num_experts]

    @property
    def parameter_count(self) -> int:
        return super().parameter_count + self.routing.expert_parameters + self.router.num_experts * self.hidden_size

    def active_share(self, shape: Sequence[int]) -> float:
        return self.router.top_k / self.router.num_experts if len(shape) == 3 else 1.0

    def activation_values(self, cp: int) -> float:
        shared = self.shared.mlp.activation_values(cp) if self.shared else 0
        return 2 * self.router.top_k * self.intermediate_size + 2 * self.router.num_experts + shared

    @property
    def sizes(self) -> Mapping[str, int]:
        router = self.router
        return {"experts": router.num_experts, "experts a token": router.top_k, "expert width": self.intermediate_size}

    def shrunk_config(self, config: Mapping[str, Any], shrinker: Shrinker) -> Mapping[str, Any]:
        router, top_k = self.router, min(self.router.top_k, 2)
        count = shrinker.size(router.num_experts, at_least=max(6, 2 * router.num_groups), step=router.num_groups)
        changes = {self.width_key: shrinker.width(self.intermediate_size, at_least=24)}
        for keys, size in ((_COUNT_KEYS, count), (_TOP_K_KEYS, top_k)):
            changes |= dict.fromkeys([key for key in keys if key in config] or keys, size)
        if self.shared and self.shared.width_key:
            changes[self.shared.width_key] = shrinker.width(self.shared.mlp.intermediate_size, at_least=40)
        return changes

    def stored_forms(self) -> Mapping[str, Sequence[Sequence[str]]]:
        stored_module, (gate, up, down) = self.stored_module_name or self.module_name, self.stored_projections
        forms = {name: [[name]] for name in (f"{self.router_name}.weight", "experts.gate_up_proj", "experts.down_proj")}
        for name, projections in (("gate_up_proj", (gate, up)), ("down_proj", (down,))):
            apart = [f"experts.{n}.{each}.weight" for n in range(self.router.num_experts) for each in projections]
            forms[f"experts.{name}"].append(apart)
        for name, stored in self.stored_renamings:
            forms[name].append([stored])
        return {
            f"{self.module_name}.{name}": [[f"{stored_module}.{each}" for each in form] for form in candidates]
            for name, candidates in forms.items()
        }

    def check(self, refuse: Callable[[str], Exception]) -> None:
        if isinstance(self.activation, NamedActivation) and self.activation.name not in ACTIVATIONS:
            raise NotNative(f"the activation {self.activation.name!r}")
        if self.shared:
            self.shared.mlp.check(refuse)
        self.router.check(refuse)


def moe_from_config(hf: HFConfig, width_key: str = "moe_intermediate_size", **router_settings: Any) -> MoESpec:
    """The experts that config.json describes. A family puts its defaults in `hf`, and says how its router differs."""
    counts = [key for key in _COUNT_KEYS if hf.get(key) is not None] or [_COUNT_KEYS[0]]
    if len({hf.size(key) for key in counts}) > 1:
        raise hf.refuse(f"has different numbers of experts in {' and '.join(counts)}. Keep the right one")
    aux_loss_coef = hf.get("router_aux_loss_coef", 0.001)
    router = RouterSpec(
        num_experts=hf.size(counts[0]),
        top_k=hf.size(next((key for key in _TOP_K_KEYS if hf.get(key) is not None), _TOP_K_KEYS[0])),
        aux_loss_coef=aux_loss_coef if hf.get("output_router_logits", False) else 0.0,
        **router_settings,
    )
    return MoESpec(
        hidden_size=hf.size("hidden_size"),
        router=router,
        intermediate_size=hf.size(width_key),
        width_key=width_key,
        activation=NamedActivation(hf.get("hidden_act", "silu")),
    )


class MoE(nn.Module):
    def __init__(self, spec: MoESpec) -> None:
        super().__init__()
        self.spec = spec
        self.add_module(spec.router_name, Router(spec.hidden_size, spec.router))
        self.experts = spec.build_experts()
        if spec.shared:
            self.add_module(spec.shared.module_name, spec.shared.mlp.build())
            if spec.shared.gate_name:
                self.add_module(spec.shared.gate_name, Projection(spec.hidden_size, 1, style="replicate"))

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        """From and to [tokens, hidden size]."""
        y, shared = self.experts(x, *getattr(self, self.spec.router_name).route(x, inputs)), self.spec.shared
        if shared is None:
            return y
        for_all = getattr(self, shared.module_name)(x, inputs)
        if shared.gate_name:
            for_all = for_all * apply_projection(getattr(self, shared.gate_name), x, inputs).sigmoid()
        return y + for_all
