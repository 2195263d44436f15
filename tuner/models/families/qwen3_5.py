"""Qwen3.5, whose layers are mostly recurrent. Qwen3.6 has the same model types."""

from collections.abc import Callable
from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.delta_net.layer import GatedDeltaNetSpec
from tuner.models.families.llama import llama
from tuner.models.families.vision import with_vision
from tuner.models.hf_config import HFConfig
from tuner.models.mlp import MLPSpec
from tuner.models.moe import SharedExpertSpec, moe_from_config


def qwen3_5_text(hf: HFConfig) -> DecoderArchitecture:
    """Llama with Gated DeltaNet in three layers of four. The fourth has gated attention, with RoPE on a part."""
    hf = hf.with_defaults(**_QWEN3_5)
    a = llama(hf).with_mlp(bias=False)
    norm = a.norm._replace(offset=1.0)
    a = a.with_attention(qk_norm=norm, output_gate=True, rope=a.attentions[0].rope.with_partial_factor())
    delta_net = GatedDeltaNetSpec(
        hidden_size=a.hidden_size,
        num_key_heads=hf.size("linear_num_key_heads", 16),
        num_value_heads=hf.size("linear_num_value_heads", 32),
        key_head_dim=hf.size("linear_key_head_dim", 128),
        value_head_dim=hf.size("linear_value_head_dim", 128),
        conv_width=hf.size("linear_conv_kernel_dim", 4),
        norm_eps=norm.eps,
        activation=hf.get("hidden_act", "silu"),
    )
    full_every = hf.size("full_attention_interval", 4)
    recurrent = hf.layers_of_type("linear_attention", [(n + 1) % full_every != 0 for n in range(a.num_layers)])
    layers = [
        replace(layer, mixer=delta_net) if flag else layer for layer, flag in zip(a.layers, recurrent, strict=True)
    ]
    return replace(a, layers=tuple(layers), norm=norm, untrained_prefixes=("mtp.",))


def qwen3_5(hf: HFConfig) -> DecoderArchitecture:
    return _beside_a_tower(qwen3_5_text, hf)


def qwen3_5_moe_text(hf: HFConfig) -> DecoderArchitecture:
    """Qwen3.5 with routed experts in place of the MLP, and a shared expert that a sigmoid gates."""
    hf = hf.with_defaults(**_QWEN3_5_MOE)
    width_key = "shared_expert_intermediate_size"
    a = qwen3_5_text(hf.with_values({**hf.values, "intermediate_size": hf.size(width_key)}))
    mlp = a.layers[0].feed_forward
    assert isinstance(mlp, MLPSpec)
    shared = SharedExpertSpec(mlp=mlp, module_name="shared_expert", gate_name="shared_expert_gate", width_key=width_key)
    return a.with_feed_forward(replace(moe_from_config(hf), shared=shared))


def qwen3_5_moe(hf: HFConfig) -> DecoderArchitecture:
    return _beside_a_tower(qwen3_5_moe_text, hf)


def _beside_a_tower(family: Callable[[HFConfig], DecoderArchitecture], hf: HFConfig) -> DecoderArchitecture:
    """A model that also sees. For text, the three axes of its RoPE all have the same position."""
    a = family(hf.with_values(hf.get("text_config", {}))).with_rope_axes([11, 11, 10])
    return with_vision(replace(a, tied_embeddings=hf.get("tie_word_embeddings", False)), hf, 248056)


# What transformers takes for a key that is absent.
_QWEN3_5 = {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}
_QWEN3_5_MOE = {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

FAMILIES = (qwen3_5_text, qwen3_5, qwen3_5_moe_text, qwen3_5_moe)
