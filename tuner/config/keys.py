"""The schema's dataclasses, read as keys: the loader, the writer and the reference all go through here."""

from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tuner.config.schema import Config


@dataclass(frozen=True)
class Key:
    name: str
    type: Any
    field: Field[Any]

    @property
    def required(self) -> bool:
        return self.field.default is MISSING and self.field.default_factory is MISSING

    @property
    def rest(self) -> bool:
        return bool(self.field.metadata["rest"])


def keys_of(section: Any) -> dict[str, Key]:
    """The keys of a section, or of its class."""
    return _keys_of(section if isinstance(section, type) else type(section))


@cache
def _keys_of(section: Any) -> dict[str, Key]:
    hints = get_type_hints(section)
    return {field.name: Key(field.name, hints[field.name], field) for field in fields(section) if field.metadata}


@cache
def all_keys(section: Any = Config, prefix: str = "") -> dict[str, Key]:
    """Every declared key by its dotted name, each section before its own keys."""
    found: dict[str, Key] = {}
    for key in keys_of(section).values():
        if not key.rest:
            found[prefix + key.name] = key
            if inner := section_in(key.type):
                found |= all_keys(inner, f"{prefix}{key.name}.")
    return found


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def section_in(hint: Any) -> Any:
    """The dataclass that a key holds, alone or in a list; None for other keys."""
    for option in alternatives(hint):
        if is_dataclass(option):
            return option
        if get_origin(option) is list and (inner := section_in(get_args(option)[0])):
            return inner
    return None


def words_of(hint: Any) -> list[str]:
    """The fixed words that a key accepts."""
    words: list[str] = []
    for option in alternatives(hint):
        if get_origin(option) is Literal:
            words += [str(word).lower() if isinstance(word, bool) else str(word) for word in get_args(option)]
        words += {bool: ["true", "false"], NoneType: ["null"]}.get(option, [])
    return words


def kinds_of(hint: Any) -> list[str]:
    """What a key accepts besides fixed words, in plain language."""
    names = {int: "a whole number", float: "a number", str: "text", list: "a list", tuple: "a list", dict: "a mapping"}
    kinds = ["a section" if is_dataclass(o) else names.get(get_origin(o) or o) for o in alternatives(hint)]
    if "a list" in kinds and section_in(hint):
        kinds.insert(0, "a section")
    return list(dict.fromkeys(kind for kind in kinds if kind))


def either(choices: list[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
