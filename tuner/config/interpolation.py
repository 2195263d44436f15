"""`${...}` in values, resolved by omegaconf once every layer is merged."""

import re
from collections.abc import Iterator
from dataclasses import MISSING, is_dataclass
from typing import Any

from tuner.config.expansion import check_expansion
from tuner.config.keys import all_keys, keys_of
from tuner.config.schema import Config
from tuner.config.tree import Node
from tuner.errors import UserError, did_you_mean


def interpolate(tree: Node) -> None:
    check_expansion(tree)
    pending = list(_interpolations(tree, ()))
    if not pending:
        return
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        for path, node in pending:  # noqa: B007 (the refusal below names them)
            OmegaConf.create({"syntax": node.value})
        scope = OmegaConf.create(_over_defaults(Config, tree.plain()))
        for path, node in pending:
            value: Any = scope
            for part in path:
                value = value[part]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            resolved = node.holding(value)
            node.value, node.text = resolved.value, resolved.text
    except OmegaConfBaseException as error:
        raise UserError(_message(".".join(map(str, path)), node, str(error).splitlines()[0])) from None


def escape(text: str) -> str:
    """Text that interpolation turns back into itself."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _interpolations(node: Node, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Node]]:
    if isinstance(node.value, dict | list):
        for key, child in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            yield from _interpolations(child, (*path, key))
    elif isinstance(node.value, str) and "${" in node.value:
        yield path, node


def _over_defaults(section: Any, given: dict[str, Any]) -> dict[str, Any]:
    """So that `${seed}` works where seed is left at its default."""
    values = dict(given)
    for key in keys_of(section).values():
        if is_dataclass(key.type) and isinstance(inner := values.get(key.name, {}), dict):
            values[key.name] = _over_defaults(key.type, inner)
        elif key.field.default is not MISSING:
            values.setdefault(key.name, key.field.default)
    return values


def _message(key: str, node: Node, problem: str) -> str:
    opening = f"{key} is {node.value} ({node.origin})"
    if variable := re.search(r"Environment variable '(.+?)' not found", problem):
        return (
            f"{opening}, and the environment variable {variable[1]} is not set.\n"
            f"Set it, or give a default: ${{oc.env:{variable[1]},DEFAULT}}."
        )
    if missing := re.search(r"Interpolation key '(.+?)' not found", problem):
        problem = f"there is no key {missing[1]}.{did_you_mean(missing[1], all_keys())}"
    return f"{opening}, which cannot be resolved: {problem}\nFor the characters themselves, write \\${{."
