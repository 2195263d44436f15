"""A merged tree into the schema's dataclasses. Whatever does not fit is refused, with the nearest right word."""

import math
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from tuner.config import other_trainers
from tuner.config.custom import Custom
from tuner.config.keys import Key, all_keys, alternatives, either, keys_of, kinds_of, section_in, words_of
from tuner.config.schema import Config
from tuner.config.tree import NO_BREAK_SPACE, OVERRIDES, REQUIRED, Node, read_scalar
from tuner.errors import UserError, did_you_mean

_AUTO_MEANS_UNSET = {"batch_size", "micro_batch_tokens"}
_NO_FIT = object()


def build(tree: Node) -> Config:
    return _section(Config, tree, "")


def _origins(node: Node, prefix: str) -> Iterator[tuple[str, str]]:
    """A lone section answers to both `dataset.path` and `dataset.0.path`, however it was written."""
    if isinstance(node.value, dict | list):
        for name, child in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            yield f"{prefix}{name}", child.origin
            yield from _origins(child, f"{prefix}{name}.")
            if isinstance(name, int) and len(node.value) == 1 and _holds_sections(prefix[:-1]):
                yield from _origins(child, prefix)
            elif isinstance(child.value, dict) and _holds_sections(f"{prefix}{name}"):
                yield f"{prefix}{name}.0", child.origin
                yield from _origins(child, f"{prefix}{name}.0.")


def _holds_sections(name: str) -> bool:
    key = all_keys().get(name)
    return key is not None and any(get_origin(option) is list for option in alternatives(key.type))


def _section(section: Any, node: Node, prefix: str) -> Any:
    keys = {name: key for name, key in keys_of(section).items() if not key.rest}
    rest = next((key for key in keys_of(section).values() if key.rest), None)
    given: dict[str, Node] = node.value
    others = {name: child for name, child in given.items() if name not in keys}
    if others and not (rest and _takes_arguments(keys, given)):
        name, *more = others
        message = _unknown_key(prefix, name, others[name], keys)
        if theirs := list(filter(other_trainers.is_theirs, more)):
            message += "\n" + other_trainers.describe_all(theirs)
        raise UserError(message)

    values = {name: _setting(keys[name], child, prefix + name) for name, child in given.items() if name in keys}
    if rest:
        values[rest.name] = {name: convert(Any, child, prefix + name) for name, child in others.items()}
    for key in keys.values():
        if key.required and key.name not in values:
            raise UserError(_not_set(prefix + key.name, key.type))
        if is_dataclass(key.type) and key.name not in values:
            values[key.name] = _section(key.type, node.holding({}), f"{prefix}{key.name}.")
    origins = {name.removeprefix(prefix): origin for name, origin in _origins(node, prefix)}
    return section(**values, config_key=prefix.removesuffix("."), origins=origins)


def _takes_arguments(keys: dict[str, Key], given: dict[str, Node]) -> bool:
    if "_component_" in given:
        return given["_component_"].value is not None
    return "_component_" not in keys or keys["_component_"].field.default is not None


def _setting(key: Key, node: Node, name: str) -> Any:
    if name in _AUTO_MEANS_UNSET and node.value == "auto":
        return None
    if key.type is Custom:
        return Custom({} if node.value is None else convert(dict[str, Any], node, name))
    value = convert(key.type, node, name)
    minimum, above, maximum = (key.field.metadata[bound] for bound in ["minimum", "above", "maximum"])
    for number in value if isinstance(value, list | tuple) else [value]:
        if type(number) not in (int, float):
            continue
        for broken, rule in [
            (minimum is not None and number < minimum, f"at least {minimum}"),
            (above is not None and number <= above, f"more than {above}"),
            (maximum is not None and number > maximum, f"at most {maximum}"),
        ]:
            if broken:
                unset = ", or null" if NoneType in alternatives(key.type) else ""
                raise UserError(f"{name} is {node.text or number} ({node.origin}), but must be {rule}{unset}.")
    return value


def convert(hint: Any, node: Node, name: str) -> Any:
    """The value as that type, or a refusal that calls it `name`."""
    if node.value == REQUIRED:
        raise UserError(f"{name} is {REQUIRED} ({node.origin}), so it must be set. Add {name}=... to the command.")
    if hint is Any:
        if not isinstance(node.value, dict | list):
            return node.value
        hint = dict[str, Any] | list[Any]
    options = alternatives(hint)
    if not isinstance(node.value, dict | list) and (value := _scalar(options, node)) is not _NO_FIT:
        return value
    for option in options:
        if (value := _container(option, node, name)) is not _NO_FIT:
            return value
    if str in options and node.value is not None and node.text is not None:  # an override that only looks like YAML
        return node.text
    raise UserError(_wrong_value(name, node, hint))


def _scalar(options: tuple[Any, ...], node: Node) -> Any:
    words = [word for option in options if get_origin(option) is Literal for word in get_args(option)]
    if node.text in words:
        return node.text
    if isinstance(node.value, str) and str in options:
        return str(Path(node.value).expanduser()) if node.value.startswith("~/") else node.value
    # A quoted number, or one from an environment variable, is still a number where text is not allowed.
    value = read_scalar(node.value) if isinstance(node.value, str) else node.value
    if any(word == value and type(word) is type(value) for word in words):
        return value
    if type(value) not in (int, float):
        return value if type(value) in options else _NO_FIT
    if not math.isfinite(value):
        return _NO_FIT
    if type(value) in options:
        return value
    if float in options:
        return float(value)
    return int(value) if int in options and value == int(value) else _NO_FIT


def _container(option: Any, node: Node, name: str) -> Any:
    shape, inner = get_origin(option), get_args(option)
    if is_dataclass(option) and (node.value is None or isinstance(node.value, dict)):
        return _section(option, node if node.value else node.holding({}), f"{name}.")
    if shape is dict and isinstance(node.value, dict):
        return {key: convert(inner[1], child, f"{name}.{key}") for key, child in node.value.items()}
    if shape in (list, dict) and node.value is None:
        return shape()
    if shape is list and not isinstance(node.value, list):
        broken_list = node.origin in OVERRIDES and str(node.value).startswith("[")
        return _NO_FIT if inner[0] is Any or broken_list else [convert(inner[0], node, name)]
    if shape is list and len(node.value) == 1 and section_in(inner[0]):
        return [convert(inner[0], node.value[0], name)]
    if shape in (list, tuple) and isinstance(node.value, list):
        hints = [inner[0]] * len(node.value) if shape is list or inner[-1] is ... else inner
        if len(hints) == len(node.value):
            return shape(convert(hints[i], child, f"{name}.{i}") for i, child in enumerate(node.value))
    return _NO_FIT


def _unknown_key(prefix: str, name: str, node: Node, siblings: dict[str, Key]) -> str:
    opening = f"{prefix}{name if name.isprintable() else ascii(name)} ({node.origin}) is not a setting."
    if "\xa0" in name:
        return f"{opening} {NO_BREAK_SPACE}"
    everywhere = all_keys()
    if prefix + name in everywhere:
        section, inner = name.split(".", 1)
        return f"{opening} In a file, dots do not nest keys: write `{section}: {{{inner}: ...}}`."
    if ":" in name or "=" in name:
        return f"{opening} Write `key: value`, with a colon and a space."
    elsewhere = [dotted for dotted, key in everywhere.items() if key.name == name]
    if other_trainers.is_theirs(name):
        return f"{opening} {other_trainers.advice_for(name)}"
    if elsewhere:
        return f"{opening} Did you mean {min(elsewhere, key=len)}?"
    if did_you_mean(name, siblings):
        return opening + did_you_mean(prefix + name, [prefix + sibling for sibling in siblings])
    if prefix:
        return f"{opening} The keys of {prefix[:-1]} are {', '.join(siblings)}."
    return opening + (did_you_mean(name, everywhere) or " Settings for your own recipe go under custom.")


def _not_set(name: str, hint: Any) -> str:
    if section := section_in(hint):
        name = f"{name}.{next(iter(keys_of(section)))}"
    return f"{name} is not set. Add it to the config, or add {name}=... to the command."


def _wrong_value(name: str, node: Node, hint: Any) -> str:
    shapes: dict[type, str] = {dict: "a section", list: "a list"}
    shown = shapes.get(type(node.value)) or node.text or "empty"
    message = f"{name} is {shown} ({node.origin}), but must be {either(kinds_of(hint) + words_of(hint))}."
    if isinstance(node.value, dict | list):
        return message + (" If it is text, put it in quotes." if str in alternatives(hint) else "")
    if "\xa0" in shown:
        return f"{message} {NO_BREAK_SPACE}"
    if section := section_in(hint):
        value = other_trainers.OUR_OPTIMIZERS.get(shown, shown) if name == "optimizer" else node.text
        return f"{message} Did you mean {name}.{next(iter(keys_of(section)))}={value}?"
    if node.text and node.text.lower() == "none" and NoneType in alternatives(hint):
        return f"{message} Did you mean null?"
    common_names = {"bfloat16": "bf16", "float32": "fp32", "float16": "fp16", "gpu": "cuda"}
    typed = (node.text or "").lower()
    return message + did_you_mean(common_names.get(typed, typed), words_of(hint))
