"""Mistral AI's families."""

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.hf_config import HFConfig


def mistral(hf: HFConfig) -> DecoderArchitecture:
    """Llama without biases, and with a sliding window if it has a size."""
    hf = hf.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    a = llama(hf)
    windows = hf.windows([hf.get("sliding_window") is not None] * a.num_layers)
    return a.with_attention(qkv_bias=False, output_bias=False).with_mlp(bias=False).with_windows(windows)


FAMILIES = (mistral,)
