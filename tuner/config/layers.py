"""Bases, the config and the overrides, merged into one tree. The schema plays no part yet."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuner.config import bundled
from tuner.config.limits import MAX_EXTENDS, MAX_FILE_BYTES, Size, check_depth
from tuner.config.tree import OVERRIDE, OVERRIDES, Node, read_override_value, read_yaml
from tuner.errors import UserError, did_you_mean

# Its keys are module names, which have dots of their own, and half of one plan makes no sense beside another.
_PLAN = "tensor_parallel_plan"
_OVERRIDES_LAYER = 1
_DOTTED_NAME = re.compile(r"\w+(\.\w+)+")


def read_layers(config: str | Path | None, overrides: Sequence[str] = ()) -> Node:
    tree = Node({}, OVERRIDE) if config is None else _read_file(str(config), Path(), "", (), Size())
    for override in overrides:
        apply_override(tree, override)
    return tree


def apply_override(tree: Node, override: str) -> None:
    key, equals, text = override.partition("=")
    key = key.strip()
    path = _split(key.removeprefix("~"))
    check_depth(len(path), OVERRIDE)
    if key.startswith("~") and not equals and all(path):
        _remove(tree, path, key)
        return
    if not equals or not all(path) or key.startswith("~"):
        raise UserError(
            f"'{override}' is not an override. Write key=value, with no spaces around the =, or ~key to remove a key.\n"
            "Put quotes around a value that has spaces."
        )
    if key == "extends":
        raise UserError("extends belongs in a config file. On the command line, name the config with --config.")
    if not text:
        raise UserError(f"The override {key}= has no value. Give it one, or write {key}=null to unset it.")
    _assign(tree, path, read_override_value(text, _OVERRIDES_LAYER), key)


def apply_value(tree: Node, key: str, value: Any, origin: str = OVERRIDE) -> None:
    """As an override does, for a plain value: a scalar, a list or a dict."""
    path = _split(key)
    if not all(path):
        raise UserError(f"{key!r} is not the name of a setting.")
    check_depth(len(path), origin)
    _assign(tree, path, Node(None, origin, _OVERRIDES_LAYER if origin in OVERRIDES else 0).holding(value), key)


def _read_file(name: str, folder: Path, named_at: str, extended_by: tuple[Path, ...], size: Size) -> Node:
    path, shown = _find(name, folder, named_at)
    if path.resolve() in extended_by:
        raise UserError(f"{shown}{named_at} ends up extending itself. Remove one of the extends keys.")
    if len(extended_by) == MAX_EXTENDS:
        raise UserError(f"{shown}{named_at} passes the limit of {MAX_EXTENDS} files in a chain of extends. Merge some.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"The config {shown}{named_at} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(
            f"{shown}{named_at} passes the limit of {MAX_FILE_BYTES >> 20} MiB for a config.\n"
            "If it holds rows to train on, name it in dataset.path instead."
        )
    tree = read_yaml(content, shown, -len(extended_by), size)
    base = tree.value.pop("extends", None)
    if base is None or base.value is None:
        return tree
    if base.text is None:
        raise UserError(f"extends ({base.origin}) must be the name or file of one config.")
    return merge(_read_file(base.text, path.parent, f" ({base.origin})", (*extended_by, path.resolve()), size), tree)


def _find(name: str, folder: Path, named_at: str) -> tuple[Path, str]:
    path = folder / Path(name).expanduser()
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110  (Path raises on a long name)
        return path, str(path)
    known = bundled.configs() | bundled.bases()
    if name in known:
        return known[name], f"{name}.yaml"
    beside = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*.y*ml") if Path(name).name]
    raise UserError(
        f"The config {name}{named_at} is neither a file nor a bundled config.{did_you_mean(name, [*beside, *known])}\n"
        "`tune ls` lists the bundled ones."
    )


def merge(base: Node | None, later: Node, key: str = "") -> Node:
    """Sections merge key by key; anything else replaces what was there."""
    if base is not None and isinstance(base.value, list) and len(base.value) == 1:
        base = base.value[0] if isinstance(later.value, dict) else base
    if base is None or not isinstance(base.value, dict) or key == _PLAN:
        return later
    if later.value is None and later.text == "":  # a heading whose lines are all commented out
        return base
    if not isinstance(later.value, dict):
        return later
    merged = {name: merge(base.value.get(name), child, name) for name, child in later.value.items()}
    return Node(base.value | merged, later.origin, later.layer)


def _split(key: str) -> list[str]:
    return key.split(".", 1) if key.startswith(f"{_PLAN}.") else key.split(".")


def _assign(tree: Node, path: list[str], value: Node, key: str) -> None:
    node = tree
    for depth, part in enumerate(path):
        if isinstance(node.value, str) and "${" in node.value:
            parent = ".".join(path[:depth])
            raise UserError(f"{key} cannot be overridden, because {parent} is {node.value} ({node.origin}).")
        if not isinstance(node.value, dict | list) or (path == [_PLAN, "_component_"] and _lists_modules(node, depth)):
            node.value, node.text, node.origin, node.layer = {}, None, value.origin, value.layer
        children, slot = _slot(node, path, depth, key)
        before = children.get(slot) if isinstance(children, dict) else next(iter(children[slot:]), None)
        if depth == len(path) - 1 and _names_component(before, value):
            value = Node({"_component_": value}, value.origin, value.layer)
        node = merge(before, value, part) if depth == len(path) - 1 else before or value.holding({})
        if isinstance(children, list):
            children[slot : slot + 1] = [node]
        else:
            children[slot] = node


def _names_component(section: Node | None, value: Node) -> bool:
    """`optimizer=torch.optim.SGD` is short for `optimizer._component_=torch.optim.SGD`."""
    has_one = section is not None and isinstance(section.value, dict) and "_component_" in section.value
    return has_one and isinstance(value.value, str) and bool(_DOTTED_NAME.fullmatch(value.value))


def _lists_modules(node: Node, depth: int) -> bool:
    return depth == 1 and "_component_" not in node.value


def _remove(tree: Node, path: list[str], key: str) -> None:
    node = tree
    for depth, part in enumerate(path):
        children, slot = _slot(node, path, depth, key) if isinstance(node.value, dict | list) else ({}, part)
        if slot not in (children if isinstance(children, dict) else range(len(children))):
            nearest = did_you_mean(part, children) if isinstance(children, dict) else ""
            raise UserError(f"The override {key} removes a key that the config does not set.{nearest}")
        node = children[slot]
    del children[slot]


def _slot(node: Node, path: list[str], depth: int, key: str) -> tuple[Any, Any]:
    """The container and index that one part of a path names. A lone section and a list of one are the same."""
    part, parent = path[depth], ".".join(path[:depth])
    if isinstance(node.value, dict):
        if not part.isdecimal() or depth == 0 or path[0] == "custom" or part in node.value:
            return node.value, part
        node.value = [Node(node.value, node.origin, node.layer)] if node.value else []
    if part.isdecimal() and int(part) <= len(node.value):
        return node.value, int(part)
    if not part.isdecimal() and len(node.value) == 1 and isinstance(node.value[0].value, dict):
        return node.value[0].value, part
    raise UserError(
        f"The override of {key} does not fit {parent}, which is a list of {len(node.value)} ({node.origin}).\n"
        f"Name an entry by its number from 0, as in {'.'.join([parent, '0', *path[depth + part.isdecimal() :]])}."
    )
