"""The model families, each as its difference from Llama."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tuner.core.architecture import Architecture
from tuner.core.layer_spec import LayerSpec
from tuner.models.attention import AttentionSpec
from tuner.models.decoder import DecoderArchitecture
from tuner.models.fallback.architecture import fallback_architecture
from tuner.models.hf_config import HFConfig, NotNative, text_part
from tuner.models.mlp import MLPSpec
from tuner.models.norm import NormSpec
from tuner.models.rope import RopeSpec


def llama(hf: HFConfig) -> DecoderArchitecture:
    hidden_size, num_heads = hf.size("hidden_size"), hf.size("num_attention_heads")
    head_dim, max_positions = hf.size("head_dim", hidden_size // num_heads), hf.size("max_position_embeddings", 2048)
    attention = AttentionSpec(
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=hf.size("num_key_value_heads", num_heads),
        head_dim=head_dim,
        rope=RopeSpec(parameters=hf.rope(), head_dim=head_dim, max_positions=max_positions),
        qkv_bias=hf.get("attention_bias", False),
        output_bias=hf.get("attention_bias", False),
        dropout=hf.get("attention_dropout", 0.0),
    )
    mlp = MLPSpec(
        hidden_size=hidden_size,
        intermediate_size=hf.size("intermediate_size"),
        activation=hf.get("hidden_act", "silu"),
        bias=hf.get("mlp_bias", False),
    )
    return DecoderArchitecture(
        vocab_size=hf.size("vocab_size"),
        hidden_size=hidden_size,
        layers=(LayerSpec(attention, mlp),) * hf.size("num_hidden_layers"),
        max_positions=max_positions,
        tied_embeddings=hf.get("tie_word_embeddings", False),
        norm=NormSpec(eps=hf.get("rms_norm_eps", 1e-6)),
    )


def mistral(hf: HFConfig) -> DecoderArchitecture:
    """Llama without biases, and with a sliding window if it has a size."""
    hf = hf.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    a = llama(hf)
    windows = hf.windows([hf.get("sliding_window") is not None] * a.num_layers)
    return a.with_attention(qkv_bias=False, output_bias=False).with_mlp(bias=False).with_windows(windows)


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


def gemma(hf: HFConfig) -> DecoderArchitecture:
    """Llama with scaled embeddings, GELU, and norms whose weights start at zero."""
    hf = hf.with_defaults(**_GEMMA)
    a = llama(hf).with_mlp(bias=False)
    if hf.get("hidden_act") == "gelu":  # the first releases say so, and mean its tanh approximation
        a = a.with_mlp(activation="gelu_pytorch_tanh")
    return replace(a, embedding_scale=a.hidden_size**0.5, norm=a.norm._replace(offset=1.0))


def gemma2(hf: HFConfig, full_every: int = 2) -> DecoderArchitecture:
    """Gemma with norms after attention and the MLP too, soft caps, and a window in every other layer."""
    hf = hf.with_defaults(**_GEMMA2)
    a = gemma(hf).with_mlp(activation=hf.get("hidden_activation", "gelu_pytorch_tanh"))
    a = a.with_attention(scale=hf.get("query_pre_attn_scalar", 256) ** -0.5, softcap=hf.get("attn_logit_softcapping"))
    a = a.with_windows(hf.windows([(layer + 1) % full_every != 0 for layer in range(a.num_layers)]))
    return replace(a, output_norms=True, logit_cap=hf.get("final_logit_softcapping"))


def gemma3_text(hf: HFConfig) -> DecoderArchitecture:
    """Gemma 2 with q/k norms in place of the caps, more windowed layers, and a RoPE of their own for those."""
    hf = hf.with_defaults(**_GEMMA3)
    if hf.get("attn_logit_softcapping"):
        raise hf.refuse("has attn_logit_softcapping, which Gemma 3 does not use. Set it to null")
    by_type = hf.get("rope_parameters", {})
    full = {**(by_type.get("full_attention") or {}), **hf.get("rope_scaling", {})}
    if "type" in full:
        full["rope_type"] = full["type"]
    local = {"rope_theta": hf.get("rope_local_base_freq", 10000.0), "rope_scaling": by_type.get("sliding_attention")}
    a = gemma2(
        hf.with_values({**hf.values, "rope_scaling": full, "rope_parameters": None}),
        full_every=hf.size("sliding_window_pattern", 6),
    )
    windowed = [number for number, attention in a.attentions.items() if attention.window]
    local_rope = replace(a.attentions[0].rope, parameters=hf.with_values(local).rope())
    return a.with_attention(qk_norm=a.norm).with_attention(windowed, rope=local_rope)


def gemma3(hf: HFConfig) -> DecoderArchitecture:
    """The text part of a Gemma 3 that also sees."""
    a = gemma3_text(hf.with_values(hf.get("text_config", {})))
    if a.logit_cap:
        raise hf.refuse("has final_logit_softcapping, which Gemma 3 does not use beside a vision tower. Set it to null")
    return replace(a, tied_embeddings=hf.get("tie_word_embeddings", True))


def phi3(hf: HFConfig) -> DecoderArchitecture:
    """Mistral with fused matrices in its files, and RoPE on a part of each head. Also Phi 3.5 and Phi 4."""
    hf = hf.with_defaults(**_PHI3)
    if hf.get("resid_pdrop"):
        raise NotNative("resid_pdrop")
    key = "rope_scaling" if hf.get("rope_scaling") else "rope_parameters"
    rope = hf.get(key, {})
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # what the first releases called it
        rope = {**rope, "rope_type": "longrope"}
    a = mistral(hf.with_values({**hf.values, key: rope, "layer_types": None}))
    whole = a.attentions[0].rope
    a = a.with_attention(rope=replace(whole, share=whole.parameters.get("partial_rotary_factor", 1.0)))
    return replace(a, fused_weights=True)


# What transformers takes for a key that is absent. Gemma 3's published configs leave out even sizes.
_GEMMA = {
    "vocab_size": 256000,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA2 = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
_PHI3 = {
    "num_key_value_heads": None,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}

FAMILIES: dict[str, Callable[[HFConfig], DecoderArchitecture]] = {
    family.__name__: family for family in (llama, mistral, qwen2, qwen3, gemma, gemma2, gemma3_text, gemma3, phi3)
}


def architecture_of(config: Mapping[str, Any], where: str) -> Architecture:
    """The architecture that a config.json describes. What the decoder lacks goes to transformers, or is refused."""
    hf = HFConfig(config, where)
    text = hf.with_values(text_part(config))
    quantization = hf.get("quantization_config") or text.get("quantization_config")
    # Weights that the quantize recipe wrote are read as the floats they stand for, unless inputs are rounded too.
    if quantization and "'_type': 'IntxWeightOnlyConfig'" not in str(quantization):
        raise hf.refuse("describes quantised weights. Use the unquantised model")
    if hf.get("auto_map") and hf.get("model_type") in FAMILIES.keys() - {"phi3"}:  # Phi's code is now in transformers
        raise hf.refuse("names model code of its own (auto_map), which tune does not run. Choose a model without it")
    # Gemma 4 says "vision" where only image tokens see ahead.
    if text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False:
        raise hf.refuse("describes bidirectional attention, which sees the token to predict. Choose a causal model")
    try:
        return _native(hf)
    except NotNative as lack:
        return fallback_architecture(hf, str(lack))


def keys_read(config: Mapping[str, Any], where: str) -> set[str]:
    """The keys that this model's family understands, present or not."""
    hf = HFConfig(config, where)
    with suppress(NotNative):
        _native(hf)
    return hf.read


def _native(hf: HFConfig) -> DecoderArchitecture:
    model_type = hf.values.get("model_type")
    if not isinstance(model_type, str):
        raise hf.refuse("has no model_type. Use a model in Hugging Face format")
    if model_type not in FAMILIES:
        raise NotNative(f"model_type {model_type!r}")
    if text_part(hf.values).get("per_layer_config"):
        raise NotNative("per_layer_config")
    a = FAMILIES[model_type](hf)
    if hf.values.get("text_config"):
        a = replace(a, module_prefixes=("model.language_model.", "lm_head."))
    for layer in a.layers:
        layer.feed_forward.check(hf.refuse)  # first: transformers may accept what the mixer's check would refuse
        layer.mixer.check(hf.refuse)
    return a
