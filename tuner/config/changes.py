"""Copies of a frozen config with some keys changed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tuner.config.schema.settings import Settings

S = TypeVar("S", bound=Settings)


def replaced(settings: S, changes: Mapping[str, Any], origin: str | None = None) -> S:
    """A copy with those dotted keys changed, and not checked again.

    Messages about the keys will name `origin`. Without one, the new values count as defaults.
    """
    for key, value in changes.items():
        name, _, inner_key = key.partition(".")
        if inner_key:
            value = replaced(getattr(settings, name), {inner_key: value}, origin)
        elif isinstance(value, Settings):
            value = replace(value, config_key=settings.name_of(name))
        origins = {other: at for other, at in settings.origins.items() if not f"{other}.".startswith(f"{key}.")}
        if isinstance(value, Settings) and not inner_key:
            origins |= {f"{name}.{inner}": at for inner, at in value.origins.items()}
        if origin is not None:
            origins[key] = origin
        settings = replace(settings, **{name: value, "origins": origins})
    return settings
