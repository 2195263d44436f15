"""What goes with the weights in a Hugging Face folder, written so that transformers 4 and 5 read the same model."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tuner.core.atomic_files import json_bytes
from tuner.core.model_source import TokenizerFiles
from tuner.models.hf_config import without_quantization

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# With one of these present, transformers and vLLM use mistral-common's own template and tokens, which no run trains.
_MISTRAL_COMMON_FILE = re.compile(r"(.*/)?(tekken\.json|tokenizer\.(mm\.)?model\.v.+)")


def model_files(
    config: Mapping[str, Any], generation_config: Mapping[str, Any], tokenizer: TokenizerFiles
) -> dict[str, bytes]:
    """The config, generation config and tokenizer, by file name."""
    model = {key: value for key, value in without_quantization(config).items() if key != "auto_map"}
    text = model.get("text_config") or model  # the language model's section, beside a vision tower's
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


def for_other_tools(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The last changes to an export's files, which those of an earlier release's checkpoint need too."""
    changed = {name: content for name, content in files.items() if not _MISTRAL_COMMON_FILE.fullmatch(name)}
    for name, content in files.items():
        if name.rpartition("/")[2] not in ("config.json", "tokenizer_config.json"):
            continue
        settings = json.loads(content)
        kept = without_places(settings)
        if name == "tokenizer_config.json" and _is_phi_with_byte_pairs(files):
            # llama.cpp's converter takes any other class for SentencePiece. transformers reads Phi's tokenizer.json as
            # it is under any class, but only beside config.json, so the adapter's copy keeps the generic one.
            kept["tokenizer_class"] = "GPT2Tokenizer"
        if kept != settings:
            changed[name] = json_bytes(kept)
    return changed


def without_places(settings: Mapping[str, Any]) -> dict[str, Any]:
    """transformers notes where it read a model and each of its tokenizer's files, on whichever machine that was."""
    return {
        key: without_places(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in settings.items()
        if not (key.endswith(("name_or_path", "_file", "cache_dir")) and isinstance(value, str))
    }


def _is_phi_with_byte_pairs(files: Mapping[str, bytes]) -> bool:
    if json.loads(files["config.json"]).get("model_type") != "phi3" or "tokenizer.json" not in files:
        return False
    return (json.loads(files["tokenizer.json"]).get("decoder") or {}).get("type") == "ByteLevel"


def _ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def _rope_for_both_versions(config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 5 reads version 4's keys. Version 4 ignores `rope_parameters`, and silently takes the default base."""
    parameters = config.get("rope_parameters") or {}
    beside = {key: parameters[key] for key in ["partial_rotary_factor"] if key in parameters}
    if config.get("model_type") == "gemma3_text" and "sliding_attention" in parameters:
        beside["rope_local_base_freq"] = parameters["sliding_attention"].get("rope_theta", 10000.0)
    if config.get("model_type") in ("gemma3_text", "olmo3"):
        parameters = parameters.get("full_attention", parameters)
    if "rope_theta" not in parameters or config.get("rope_scaling"):
        return {}
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    if config.get("model_type") == "phi3" and scaled:  # version 4 takes exactly these keys
        scaling = {"type": "longrope"} | {key: scaling[key] for key in ("short_factor", "long_factor")}
        if "factor" in parameters or "attention_factor" in parameters:
            return {}
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling if scaled else None} | beside
