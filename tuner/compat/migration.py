"""The shortest native config that says what a translated one does."""

from dataclasses import MISSING
from typing import Any

from tuner.config import Config, to_dict
from tuner.config.keys import keys_of, section_in

# Written even at their defaults: one turns its section on, or has another default with LoRA.
_ALWAYS = {"optimizer.lr", "lora.rank", "dpo.beta", "qat.group_size", "profiler.enabled"}


def without_defaults(cfg: Config) -> dict[str, Any]:
    kept = _changed(to_dict(cfg), Config, "")
    if not cfg.dataset:  # it trains nothing
        del kept["dataset"], kept["optimizer"]
    return kept


def _changed(values: dict[str, Any], section: Any, prefix: str) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in values.items():
        key = keys_of(section).get(name)
        inner = key and section_in(key.type)
        if inner and isinstance(value, list):
            kept[name] = [_changed(each, inner, f"{prefix}{name}.") for each in value]
        elif inner and isinstance(value, dict):
            if changed := _changed(value, inner, f"{prefix}{name}."):
                kept[name] = changed
        elif key is None or prefix + name in _ALWAYS or value != _default(key.field):
            kept[name] = value
    if not prefix and not kept.get("custom"):
        kept.pop("custom", None)
    return kept


def _default(field: Any) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
