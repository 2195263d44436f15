"""The model families, in a file for each vendor. A family is a function named after its `model_type`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tuner.core.architecture import Architecture, Quantization
from tuner.models.decoder import DecoderArchitecture
from tuner.models.fallback.architecture import fallback_architecture
from tuner.models.families import (
    deepseek,
    gemma,
    gemma4,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_5,
    smollm,
)
from tuner.models.hf_config import HFConfig, NotNative, text_part

_VENDORS = (
    llama,
    smollm,
    olmo,
    mistral,
    qwen,
    qwen3_5,
    gemma,
    gemma4,
    phi,
    gpt_oss,
    deepseek,
    granite,
)
FAMILIES: dict[str, Callable[[HFConfig], DecoderArchitecture]] = {
    family.__name__: family for vendor in _VENDORS for family in vendor.FAMILIES
}
_CODE_NOW_IN_TRANSFORMERS = {"phi3", "deepseek_v3"}  # their config.json still names the code that they first came with


def architecture_of(config: Mapping[str, Any], where: str) -> Architecture:
    """The architecture that a config.json describes. What the decoder lacks goes to transformers, or is refused."""
    hf = HFConfig(config, where)
    text = hf.with_values(text_part(config))
    section = hf.get("quantization_config", {}) or text.get("quantization_config", {})
    quantization = _quantization(hf.with_values(section))
    if hf.get("auto_map") and hf.get("model_type") in FAMILIES.keys() - _CODE_NOW_IN_TRANSFORMERS:
        raise hf.refuse("names model code of its own (auto_map), which tune does not run. Choose a model without it")
    # Gemma 4 says "vision" where only image tokens see ahead.
    if text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False:
        raise hf.refuse("describes bidirectional attention, which sees the token to predict. Choose a causal model")
    try:
        architecture: Architecture = _native(hf)
    except NotNative as lack:
        architecture = fallback_architecture(hf, str(lack))
    return replace(architecture, quantization=quantization)


def keys_read(config: Mapping[str, Any], where: str) -> set[str]:
    """The keys that this model's family understands, present or not."""
    hf = HFConfig(config, where)
    with suppress(NotNative):
        _native(hf)
    return hf.read


def _quantization(section: HFConfig) -> Quantization | None:
    # What the quantize recipe wrote is read as the floats that it stands for, unless inputs are rounded too.
    if not section.values or "'_type': 'IntxWeightOnlyConfig'" in str(section.values):
        return None
    method = section.values.get("quant_method")
    if method == "mxfp4":
        return Quantization("mxfp4")
    if method != "fp8":
        raise section.refuse(
            f"describes quantised weights of the kind {method!r}, and tune reads only 'fp8' and 'mxfp4'. "
            "Use the unquantised model"
        )
    block = section.with_defaults(weight_block_size=[128, 128]).get("weight_block_size", [])
    if len(block) not in (0, 2) or not all(type(size) is int and size > 0 for size in block):
        raise section.refuse(f"needs two sizes for weight_block_size, and has {block!r}. Restore the model's own")
    return Quantization("fp8", tuple(block) or None)


def _native(hf: HFConfig) -> DecoderArchitecture:
    model_type = hf.values.get("model_type")
    if not isinstance(model_type, str):
        raise hf.refuse("has no model_type. Use a model in Hugging Face format")
    if model_type not in FAMILIES:
        raise NotNative(f"model_type {model_type!r}")
    a = FAMILIES[model_type](hf)
    if text_part(hf.values).get("per_layer_config") and "per_layer_config" not in hf.read:
        raise NotNative("per_layer_config")
    if hf.values.get("text_config") and a.module_prefixes == Architecture.module_prefixes:
        a = replace(a, module_prefixes=("model.language_model.", "lm_head."))
    for layer in a.layers:
        layer.feed_forward.check(hf.refuse)  # first: transformers may accept what the mixer's check would refuse
        layer.mixer.check(hf.refuse)
    return a
