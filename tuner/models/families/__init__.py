"""The model families, in a file for each vendor. A family is a function named after its `model_type`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tuner.core.architecture import Architecture
from tuner.models.decoder import DecoderArchitecture
from tuner.models.fallback.architecture import fallback_architecture
from tuner.models.families import gemma, granite, llama, mistral, olmo, phi, qwen, qwen3_5, smollm
from tuner.models.hf_config import HFConfig, NotNative, text_part

_VENDORS = (
    llama,
    smollm,
    olmo,
    mistral,
    qwen,
    qwen3_5,
    gemma,
    phi,
    granite,
)
FAMILIES: dict[str, Callable[[HFConfig], DecoderArchitecture]] = {
    family.__name__: family for vendor in _VENDORS for family in vendor.FAMILIES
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
