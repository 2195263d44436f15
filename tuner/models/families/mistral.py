"""Mistral AI's families."""

from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.hf_config import HFConfig, NotNative
from tuner.models.moe import moe_from_config


def mistral(hf: HFConfig) -> DecoderArchitecture:
    """Llama without biases, and with a sliding window if it has a size."""
    hf = hf.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    a = llama(hf)
    windows = hf.windows([hf.get("sliding_window") is not None] * a.num_layers)
    return a.with_attention(qkv_bias=False, output_bias=False).with_mlp(bias=False).with_windows(windows)


def mixtral(hf: HFConfig) -> DecoderArchitecture:
    """Mistral with routed experts in place of the MLP."""
    hf = hf.with_defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    if hf.get("router_jitter_noise"):
        raise NotNative("router_jitter_noise")
    moe = moe_from_config(hf, "intermediate_size")
    moe = replace(moe, stored_module_name="block_sparse_moe", stored_projections=("w1", "w3", "w2"))
    return mistral(hf.with_values({**hf.values, "layer_types": None})).with_feed_forward(moe)


def ministral3(hf: HFConfig) -> DecoderArchitecture:
    """Mistral with YaRN, and queries that grow with their position."""
    hf = hf.with_defaults(head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5, sliding_window=None)
    rope = hf.get("rope_parameters", _MINISTRAL3_ROPE)
    a = mistral(hf.with_values({**hf.values, "rope_parameters": rope, "layer_types": None}))
    return a.with_attention(query_growth=a.attentions[0].rope.parameters.get("llama_4_scaling_beta", 0.0))


def mistral3(hf: HFConfig) -> DecoderArchitecture:
    """The text part of a Ministral 3 or a Mistral Small 3.1 that also sees."""
    text = hf.with_values(hf.get("text_config", {}))
    model_type = text.get("model_type", "mistral")
    if model_type not in ("mistral", "ministral3"):
        raise NotNative(f"model_type {model_type!r}")
    a = mistral(text) if model_type == "mistral" else ministral3(text)
    return replace(a, tied_embeddings=hf.get("tie_word_embeddings", True))


_MINISTRAL3_ROPE = {  # what transformers takes where there is none
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}

FAMILIES = (mistral, mixtral, ministral3, mistral3)
