"""Settings that are given as Python values: the keywords of a call, or a `Config` to start from."""

import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from tuner.config.components import name_of
from tuner.config.custom import Custom
from tuner.config.given_functions import dotted_name
from tuner.config.interpolation import escape
from tuner.config.keys import keys_of
from tuner.config.layers import apply_value
from tuner.config.limits import Size, check_depth
from tuner.config.loader import settle
from tuner.config.schema import Config
from tuner.config.schema.settings import Settings
from tuner.config.tree import KEYWORD, Node
from tuner.errors import UserError

# `model="name"` is short for `model={"path": "name"}`.
_MAIN_KEYS = {
    **dict.fromkeys(["model", "teacher", "tokenizer", "dataset", "dataset_val", "dataset_test"], "path"),
    "prompt": "user",
}


def apply_keyword(tree: Node, key: str, value: Any) -> None:
    """As an override does. Text is taken as it is: `${...}` in it is no reference."""
    if key == "extends":
        raise UserError("extends belongs in a config file. In a call, name the config as the first argument.")
    if key in _MAIN_KEYS and isinstance(value, str | os.PathLike):
        value = {_MAIN_KEYS[key]: value}
    apply_value(tree, key, _plain(value, key, Size()), KEYWORD)


def tree_of(cfg: Config) -> Node:
    """A tree that loads to this config: what was written, with whatever has been changed since."""
    if cfg.tree is None:
        raise UserError("This Config was not loaded. Make one with tuner.load_config.")
    tree = deepcopy(cfg.tree)
    for key, value in _differences(settle(cfg.tree)[0], cfg):
        apply_keyword(tree, key, None)  # or a mapping would be merged with the old one
        apply_keyword(tree, key, value)
    return tree


def as_successor_of(earlier: Config, cfg: Config) -> Config:
    """A config that a recipe derives still knows the recipe, and which keys of `custom` it has read."""
    return replace(cfg, recipe=earlier.recipe, custom=earlier.custom if cfg.custom == earlier.custom else cfg.custom)


def _differences(loaded: Settings, now: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key in keys_of(now).values():
        before, after = getattr(loaded, key.name), getattr(now, key.name)
        if before == after:
            continue
        if isinstance(before, Settings) and isinstance(after, Settings) and _rest(before) == _rest(after):
            yield from _differences(before, after, f"{prefix}{key.name}.")
        else:
            yield prefix + key.name, after


def _rest(section: Settings) -> dict[str, Any]:
    """The keys that the schema does not declare, such as an optimizer's arguments."""
    return next((getattr(section, key.name) for key in keys_of(section).values() if key.rest), {})


def _plain(value: Any, key: str, size: Size, depth: int = 0) -> Any:
    check_depth(depth, KEYWORD)
    size.add(Size(values=1, characters=len(value) if isinstance(value, str) else 0), KEYWORD)
    if isinstance(value, Settings):
        value = _rest(value) | {
            each.name: getattr(value, each.name)
            for each in keys_of(value).values()
            if not each.rest and (each.name in value.origins or getattr(value, each.name) != each.field.default)
        }
    if isinstance(value, Custom):
        value = value.to_dict()
    if hasattr(value, "tolist") and not callable(value):  # numpy's numbers and arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(inner, f"{key}.{name}", size, depth + 1) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, f"{key}.{index}", size, depth + 1) for index, inner in enumerate(value)]
    if isinstance(value, str | os.PathLike):
        return escape(str(os.fspath(value)))
    if value is None or isinstance(value, bool | int | float):
        return value
    if callable(value):
        return dotted_name(value, key, name_of(value))
    raise UserError(f"{key} is a {type(value).__name__}, but must be text, a number, a path, a list or a dict.")
