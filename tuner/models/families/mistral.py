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


FAMILIES = (mistral, mixtral)
