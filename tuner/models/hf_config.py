"""Reading a config.json, as transformers 4 or 5 writes it. Nothing here imports torch."""

import copy
from collections.abc import Mapping
from typing import Any

from tuner.errors import UserError

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor",),
    "proportional": (),
    "longrope": ("short_factor", "long_factor"),
}


class NotNative(Exception):
    """The config asks for something that the decoder lacks, and that transformers may have."""


class HFConfig:
    """A config.json, whose missing or unusable values are refused by name."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values = values
        self.where = where
        self.read: set[str] = set()

    def with_defaults(self, **defaults: Any) -> "HFConfig":
        """What a family means by a key that is absent. A key that is null stays so."""
        return self.with_values({**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "HFConfig":
        other = copy.copy(self)
        other.values = values
        return other

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        value = self.values.get(key)
        if value is not None and default is not None and _kind(value) != _kind(default):  # "false" would count as true
            raise self.refuse(f"needs {_kind(default)} for {key}, and has {value!r}. Restore the model's own")
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or value < 1:
            raise self.refuse(f"needs a positive whole number for {key}, and has {value!r}. Restore the model's own")
        return value

    def windows(self, windowed_by_default: list[bool]) -> tuple[int | None, ...]:
        """Each layer's sliding window or None, by `layer_types` where there is one."""
        windowed = self.layers_of_type("sliding_attention", windowed_by_default)
        return tuple(self.size("sliding_window") if flag else None for flag in windowed)

    def layers_of_type(self, layer_type: str, by_default: list[bool]) -> list[bool]:
        """For each layer, whether it has that type. The others must have full attention."""
        kinds = self.get("layer_types", [layer_type if flag else "full_attention" for flag in by_default])
        if len(kinds) != len(by_default):
            raise self.refuse(f"has {len(kinds)} layer_types for {len(by_default)} layers. Give one for each")
        if other := set(kinds) - {"full_attention", layer_type}:
            raise NotNative(f"layers of type {min(other)!r}")
        return [kind == layer_type for kind in kinds]

    def with_full_attention_rope(self) -> "HFConfig":
        """Where `rope_parameters` has a section for each type of layer, a copy whose `rope` is full attention's."""
        full = {**(self.get("rope_parameters", {}).get("full_attention") or {}), **self.get("rope_scaling", {})}
        if "type" in full:
            full["rope_type"] = full["type"]
        return self.with_values({**self.values, "rope_scaling": full, "rope_parameters": None})

    def sliding_attention_rope(self, default_theta: float) -> dict[str, Any]:
        """The other section. No top-level key applies to it."""
        section = self.get("rope_parameters", {}).get("sliding_attention")
        return self.with_values({"rope_theta": default_theta, "rope_scaling": section}).rope()

    def rope(self) -> dict[str, Any]:
        # transformers 5 keeps all of this in rope_parameters; 4 has rope_scaling, with the rest beside it.
        given = self.get("rope_scaling", {}) or self.get("rope_parameters", {})
        if nested := [key for key, value in given.items() if isinstance(value, Mapping)]:
            raise NotNative(f"RoPE parameters for {nested[0]}")
        rope = {"rope_theta": self.get("rope_theta", 10000.0)} | {k: v for k, v in given.items() if v is not None}
        kind = rope.setdefault("rope_type", rope.pop("type", "default"))
        if kind not in _ROPE_KEYS:
            raise NotNative(f"RoPE scaling of type {kind!r}")
        if (length := self.get("original_max_position_embeddings")) and kind != "default":
            rope["original_max_position_embeddings"] = length
        if missing := [key for key in _ROPE_KEYS[kind] if key not in rope]:
            raise self.refuse(
                f"has RoPE scaling of type {kind!r} without {', '.join(missing)}. Restore the model's own"
            )
        if (share := self.get("partial_rotary_factor")) is not None:
            rope.setdefault("partial_rotary_factor", share)
        return rope

    def refuse(self, problem: str) -> UserError:
        name = self.where if self.where.endswith("config.json") else f"The config.json of {self.where}"
        return UserError(f"{name} {problem}.")


def _kind(value: Any) -> str:
    kinds = {bool: "true or false", int | float: "a number", str: "text", list | tuple: "a list"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "an object")


def text_part(config: Any) -> Any:
    """The section that describes the language model: all of the config, unless the model also sees or hears."""
    return config.get("text_config") or config


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that describes the same model with floats for weights. The parts of a model may each declare their own."""
    return {
        key: without_quantization(value) if key.endswith("_config") and isinstance(value, Mapping) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def changed_config(config: Mapping[str, Any], changes: Mapping[str, Any], vocab_size: int = 0) -> dict[str, Any]:
    """A copy with other values for the language model's keys, and with `vocab_size` if that is given."""
    changed = copy.deepcopy(dict(config))
    text = text_part(changed)
    text.update(copy.deepcopy(dict(changes)))
    if "tie_word_embeddings" in changes:  # the whole model's setting outranks its part's
        changed["tie_word_embeddings"] = changes["tie_word_embeddings"]
    if "rope_theta" in changes and (rope := text.get("rope_parameters")):  # where transformers 5 keeps it
        rope.get("full_attention", rope)["rope_theta"] = changes["rope_theta"]
    if vocab_size:
        if text.get("vocab_size_per_layer_input", -1) == text.get("vocab_size"):  # Gemma 4 has a second embedding
            text["vocab_size_per_layer_input"] = vocab_size
        text["vocab_size"] = vocab_size
    return changed
