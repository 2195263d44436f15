"""Alibaba's Qwen families."""

from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.families.vision import with_vision
from tuner.models.hf_config import HFConfig
from tuner.models.moe import moe_from_config


def qwen2(hf: HFConfig) -> DecoderArchitecture:
    """Llama with biases on queries, keys and values, and optional windows in the later layers. Also Qwen 2.5."""
    hf = hf.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    a = llama(hf)
    sliding = hf.get("use_sliding_window", False) and hf.get("sliding_window") is not None
    windows = hf.windows([sliding and layer >= hf.get("max_window_layers", 28) for layer in range(a.num_layers)])
    if any(windows) and not sliding:
        raise hf.refuse("has sliding_attention in layer_types, but use_sliding_window is off. Make them agree")
    return a.with_attention(qkv_bias=True, output_bias=False).with_mlp(bias=False).with_windows(windows)


def qwen3(hf: HFConfig) -> DecoderArchitecture:
    """Qwen 2 with queries and keys normalised per head, in place of the biases."""
    a, bias = qwen2(hf.with_defaults(head_dim=128)), hf.get("attention_bias", False)
    return a.with_attention(qkv_bias=bias, output_bias=bias, qk_norm=a.norm)


def qwen3_moe(hf: HFConfig) -> DecoderArchitecture:
    """Qwen 3 with routed experts in place of the MLP. Its window, if it is on, is in every layer."""
    hf = hf.with_defaults(num_key_value_heads=4, head_dim=None)
    a = qwen3(hf.with_values({**hf.values, "max_window_layers": 0, "layer_types": None}))
    every, dense = hf.size("decoder_sparse_step", 1), hf.get("mlp_only_layers", [])
    sparse = [layer for layer in range(a.num_layers) if (layer + 1) % every == 0 and layer not in dense]
    return a.with_feed_forward(moe_from_config(hf, renormalize=hf.get("norm_topk_prob", False)), sparse)


def qwen3_vl(hf: HFConfig) -> DecoderArchitecture:
    """Qwen 3 beside a tower, with M-RoPE, and with further features of a picture added after its first layers."""
    return _beside_a_tower(qwen3(_text_of_qwen3_vl(hf)), hf)


def qwen3_vl_moe(hf: HFConfig) -> DecoderArchitecture:
    """Qwen3-VL with routed experts, which its published files hold transposed."""
    text = _text_of_qwen3_vl(hf).with_defaults(num_key_value_heads=16, num_experts_per_tok=4)
    a = qwen3_moe(text.with_values({**text.values, "norm_topk_prob": True}))
    return _beside_a_tower(replace(a, transposed_experts=True), hf)


def _text_of_qwen3_vl(hf: HFConfig) -> HFConfig:
    text = hf.with_values({**hf.get("text_config", {}), "use_sliding_window": False, "layer_types": None})
    return text.with_defaults(rope_theta=5e5, max_position_embeddings=128000)


def _beside_a_tower(a: DecoderArchitecture, hf: HFConfig) -> DecoderArchitecture:
    a = replace(a, tied_embeddings=hf.get("tie_word_embeddings", False)).with_rope_axes([24, 20, 20])
    read_blocks = hf.with_values(hf.get("vision_config", {})).get("deepstack_visual_indexes", [8, 16, 24])
    return with_vision(a, hf, 151655, deepstack_layers=len(read_blocks))


FAMILIES = (qwen2, qwen3, qwen3_moe, qwen3_vl, qwen3_vl_moe)
