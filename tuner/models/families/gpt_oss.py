"""OpenAI's gpt-oss."""

from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.hf_config import HFConfig
from tuner.models.mlp import ClampedSwiGLU
from tuner.models.moe import moe_from_config

# What transformers takes for a key that is absent.
_GPT_OSS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "num_experts_per_tok": 4,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(hf: HFConfig) -> DecoderArchitecture:
    """Llama with attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""
    hf = hf.with_values({**_GPT_OSS, **hf.values, "rope_parameters": hf.get("rope_parameters", _YARN)})
    a = llama(hf).with_attention(sinks=True)
    activation = ClampedSwiGLU(gain=hf.get("swiglu_alpha", 1.702), limit=hf.get("swiglu_limit", 7.0))
    moe = moe_from_config(hf, "intermediate_size", bias=True)
    moe = replace(moe, router_name="router", activation=activation, bias=True, transposed=True, interleaved=True)
    return a.with_feed_forward(moe).with_windows(hf.windows([number % 2 == 0 for number in range(a.num_layers)]))


FAMILIES = (gpt_oss,)
