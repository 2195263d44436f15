"""What goes with the weights in a Hugging Face folder, written so that transformers 4 and 5 read the same model."""

import json
from collections.abc import Mapping
from typing import Any

from tuner.core.atomic_files import json_bytes
from tuner.core.model_source import TokenizerFiles

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def model_files(
    config: Mapping[str, Any], generation_config: Mapping[str, Any], tokenizer: TokenizerFiles
) -> dict[str, bytes]:
    """The config, generation config and tokenizer, by file name."""
    model = {
        key: value for key, value in config.items() if key not in ("_name_or_path", "auto_map", "quantization_config")
    }
    text = config.get("text_config") or model  # the language model's section, beside a vision tower's
    text = text | _rope_for_both_versions(text) | {"use_cache": True}
    model = model | {"text_config": text} if config.get("text_config") else text
    generation = {key: config[key] for key in _TOKEN_KEYS if config.get(key) is not None}
    generation |= {
        key: value for key, value in generation_config.items() if key not in ("_from_model_config", "use_cache")
    }
    if trained := list(tokenizer.end_token_ids):
        # Generation must stop at the token that the answers were trained to end with.
        ends = list(dict.fromkeys(trained + _ids(generation.get("eos_token_id")) + _ids(config.get("eos_token_id"))))
        generation["eos_token_id"] = ends if len(ends) > 1 else ends[0]
        if trained[0] not in _ids(config.get("eos_token_id")):
            model["eos_token_id"] = trained[0]
    return {**tokenizer.files, "config.json": json_bytes(model), "generation_config.json": json_bytes(generation)}


def labelled(files: Mapping[str, bytes], dtype_name: str) -> dict[str, bytes]:
    """The files, with the type of the weights in config.json under both of its names."""
    config = json.loads(files["config.json"])
    for section in (config, config.get("text_config") or {}):
        section.update(dtype=dtype_name, torch_dtype=dtype_name)
    return {**files, "config.json": json_bytes(config)}


def _ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def _rope_for_both_versions(config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 5 reads version 4's keys. Version 4 ignores `rope_parameters`, and silently takes the default base."""
    parameters = config.get("rope_parameters") or {}
    beside = {key: parameters[key] for key in ["partial_rotary_factor"] if key in parameters}
    if config.get("model_type") == "gemma3_text" and "sliding_attention" in parameters:
        beside["rope_local_base_freq"] = parameters["sliding_attention"].get("rope_theta", 10000.0)
        parameters = parameters.get("full_attention", {})
    if "rope_theta" not in parameters or config.get("rope_scaling"):
        return {}
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    if config.get("model_type") == "phi3" and scaled:  # version 4 takes exactly these keys
        scaling = {"type": "longrope"} | {key: scaling[key] for key in ("short_factor", "long_factor")}
        if "factor" in parameters or "attention_factor" in parameters:
            return {}
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling if scaled else None} | beside
