"""What a config and each of its sections share: they are frozen, and can say where a key was set."""

from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any, NoReturn, TypeVar, dataclass_transform

from tuner.config.custom import Custom, FrozenSetting
from tuner.config.urls import without_credentials

T = TypeVar("T")


def _refuse_change(self: Any, name: str, value: object = None) -> NoReturn:
    raise FrozenSetting.of(self.name_of(name))


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """Declare a group of config keys: a frozen dataclass, which answers an assignment with what to do instead."""
    frozen: Any = dataclass(frozen=True, kw_only=True)(cls)
    frozen.__setattr__ = frozen.__delattr__ = _refuse_change
    return frozen


def found_at(key: str) -> Any:
    """The `config_key` of a section that code makes, and not the loader."""
    return field(default=key, repr=False, compare=False)


@section
class Settings:
    config_key: str = found_at("")
    """The key of this section as a user writes it, such as `teacher` or `dataset.1`. Empty for the whole config."""
    origins: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Where each of its dotted keys was set, such as `my.yaml, line 12`. Keys left at their default are absent."""

    def name_of(self, key: str) -> str:
        """One of its keys, as a user writes it."""
        return f"{self.config_key}.{key}" if self.config_key else key

    def describe(self, key: str) -> str:
        """A key's value and origin, to open a message: `tensor_parallel_dim is 3 (my.yaml, line 12)`."""
        value: Any = self
        shown: list[str] = []
        parts = key.split(".")
        while parts:
            if isinstance(value, Custom):
                value = value.to_dict()
            part = ".".join(parts) if isinstance(value, Mapping) and ".".join(parts) in value else parts[0]
            if isinstance(value, list | tuple) and not part.isdecimal():
                value = value[0] if value else None
                continue
            if not (isinstance(value, list) and len(value) == 1 and is_dataclass(value[0])):
                shown.append(part)
            value, parts = _child(value, part), parts[part.count(".") + 1 :]
        return f"{self.name_of('.'.join(shown))} is {_shown(value)} ({self.origins.get(key, 'the default')})"


def _child(value: Any, part: str) -> Any:
    if isinstance(value, list | tuple):
        return value[int(part)] if value else None
    if isinstance(value, Mapping):
        return value.get(part)
    if is_dataclass(value) and not hasattr(value, part):
        rest = next(name for name, each in value.__dataclass_fields__.items() if each.metadata.get("rest"))
        return getattr(value, rest).get(part)
    return None if value is None else getattr(value, part)


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    holds_section = is_dataclass(value[0] if isinstance(value, list) and value else value)
    if holds_section or (isinstance(value, Mapping) and len(str(value)) > 80):
        return "set"
    return without_credentials(str(value))
