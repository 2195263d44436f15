"""Hugging Face's SmolLM and SmolVLM families. SmolLM2 is a Llama."""

from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.families.vision import with_vision
from tuner.models.hf_config import HFConfig, NotNative


def smollm3(hf: HFConfig) -> DecoderArchitecture:
    """Llama without RoPE in every fourth layer, which may have a window instead."""
    hf = hf.with_defaults(
        num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
    )
    a, every = llama(hf), hf.size("no_rope_layer_interval", 4)
    layers = range(a.num_layers)
    has_rope = hf.get("no_rope_layers", [(layer + 1) % every != 0 for layer in layers])  # despite the key's name
    if len(has_rope) < a.num_layers:
        raise hf.refuse(f"has {len(has_rope)} no_rope_layers for {a.num_layers} layers. Give one for each")
    sliding = hf.get("use_sliding_window", False) and hf.get("sliding_window") is not None
    windows = hf.windows([sliding and not has_rope[layer] for layer in layers])
    if any(windows) and not sliding:
        raise hf.refuse("has sliding_attention in layer_types, but use_sliding_window is off. Make them agree")
    return a.with_windows(windows).with_attention([layer for layer in layers if not has_rope[layer]], rotates=False)


def idefics3(hf: HFConfig) -> DecoderArchitecture:
    """The first SmolVLM: a Llama beside a vision tower."""
    text = hf.with_values(hf.get("text_config", {}))
    if (model_type := text.get("model_type", "llama")) != "llama":
        raise NotNative(f"model_type {model_type!r}")
    tied = hf.get("tie_word_embeddings", False)
    a = replace(llama(text), tied_embeddings=tied, module_prefixes=("model.text_model.", "lm_head."))
    return with_vision(a, hf, 128257)


def smolvlm(hf: HFConfig) -> DecoderArchitecture:
    """SmolVLM2, which is built as the first is."""
    return idefics3(hf)


FAMILIES = (smollm3, idefics3, smolvlm)
