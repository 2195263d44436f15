"""The architecture of a model that transformers runs. Its layers are estimates, good for planning only."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.core.architecture import Architecture
from tuner.core.layer_spec import Feature, LayerSpec
from tuner.errors import how_to_install
from tuner.models.attention import AttentionSpec
from tuner.models.fallback.hf_model import blocks_of, build_model, module_prefixes
from tuner.models.hf_config import HFConfig, text_part
from tuner.models.mlp import MLPSpec
from tuner.models.rope import RopeSpec

_NO_POSITION_LIMIT = 2**20


@dataclass(frozen=True, kw_only=True)
class FallbackArchitecture(Architecture):
    lack: str  # what the decoder lacks
    config: Mapping[str, Any]
    where: str  # names the config in messages
    counted_parameters: int

    def why_not(self, feature: Feature) -> str | None:
        if feature in (Feature.SHARED_PREFIXES, Feature.CONTINUOUS_BATCHING, Feature.STATIC_DECODING):
            return "runs through transformers"
        return f"has {self.lack}, so it trains through transformers, under DDP and FSDP only"

    @property
    def parameter_count(self) -> int:
        return self.counted_parameters


@dataclass(frozen=True, kw_only=True)
class _FeedForwardEstimate(MLPSpec):
    """An MLP in size, whose weights may be stacks of experts."""

    num_experts: int | None
    top_k: int

    def active_share(self, shape: Sequence[int]) -> float:
        if self.num_experts and tuple(shape[:-2]) == (self.num_experts,):
            return self.top_k / self.num_experts
        return 1.0


def fallback_architecture(hf: HFConfig, lack: str) -> FallbackArchitecture:
    """The sizes of a model that transformers will run, because it has `lack`."""
    if importlib.util.find_spec("transformers") is None:
        raise hf.refuse(f"has {lack}, which tune trains only through transformers.\n{how_to_install('transformers')}")
    model = build_model(hf)
    head = model.get_output_embeddings()
    max_positions = getattr(model.config, "max_position_embeddings", None) or _NO_POSITION_LIMIT
    layer = _estimated_layer(model.config, text_part(hf.values), head.in_features, max_positions)
    return FallbackArchitecture(
        lack=lack,
        config=hf.values,
        where=hf.where,
        counted_parameters=sum(parameter.numel() for parameter in model.parameters()),
        vocab_size=head.out_features,
        hidden_size=head.in_features,
        layers=(layer,) * len(blocks_of(model, hf)),
        max_positions=max_positions,
        tied_embeddings=head.weight is model.get_input_embeddings().weight,
        module_prefixes=module_prefixes(hf.values),
    )


def _estimated_layer(config: Any, given: Mapping[str, Any], hidden_size: int, max_positions: int) -> LayerSpec:
    """Full attention and an MLP, from transformers' `config` object and the keys that config.json has `given`."""
    sizes = config.to_dict()
    num_heads = sizes.get(config.attribute_map.get("num_attention_heads", "num_attention_heads")) or 1
    head_dim, width = hidden_size // num_heads, sizes.get("intermediate_size")
    return LayerSpec(
        AttentionSpec(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=head_dim,
            rope=RopeSpec(parameters={}, head_dim=head_dim, max_positions=max_positions),
        ),
        _FeedForwardEstimate(
            hidden_size=hidden_size,
            intermediate_size=width if isinstance(width, int) else 4 * hidden_size,
            num_experts=given.get("num_experts") or given.get("num_local_experts"),
            top_k=given.get("num_experts_per_tok") or given.get("top_k_experts") or 1,
        ),
    )
