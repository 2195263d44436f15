"""`${...}` in values, resolved by omegaconf once every layer is merged."""

import os
import re
from collections.abc import Iterator
from dataclasses import MISSING, is_dataclass
from typing import Any

from tuner.config.environment import REFERENCE, Environment, KeyPath, Reference
from tuner.config.expansion import check_expansion
from tuner.config.keys import all_keys, keys_of
from tuner.config.schema import Config
from tuner.config.tree import Node, read_scalar
from tuner.errors import UserError, did_you_mean

_READS_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:")
_TRACING_RESOLVER = "tune.trace_env"
_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue000")  # between characters for private use


def interpolate(tree: Node) -> Environment:
    """Resolve the tree in place. Returns what it took from the environment."""
    check_expansion(tree)
    pending = list(_interpolations(tree, ()))
    if not pending:
        return Environment()
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    written = _over_defaults(Config, tree.plain())
    expressions = {path: node.value for path, node in pending}
    try:
        for path, node in pending:  # noqa: B007 (the refusal below names them)
            OmegaConf.create({"syntax": node.value})
        scope = OmegaConf.create(written)
        for path, node in pending:
            resolved = node.holding(_value_at(scope, path))
            node.value, node.text = resolved.value, resolved.text
    except OmegaConfBaseException as error:
        raise UserError(_message(".".join(map(str, path)), node, str(error).splitlines()[0])) from None
    if not any(map(_READS_VARIABLE.search, expressions.values())):
        return Environment()
    return _Tracer().trace(written, expressions, {path: node.plain() for path, node in pending})


def escape(text: str) -> str:
    """Text that interpolation turns back into itself."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def resolve_stored(value: Any) -> Any:
    """The values of a config that a run stored, as far as the variables that it refers to are still set."""
    if isinstance(value, dict):
        return {key: resolve_stored(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [resolve_stored(inner) for inner in value]
    if not isinstance(value, str) or "${" not in value:
        return value
    resolved = _resolved_alone(value, otherwise=value)
    return read_scalar(resolved) if isinstance(resolved, str) else resolved


class _Tracer:
    """Resolves a config again, with a placeholder for each variable, to see which keys the variables reach."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}
        self._calls: list[str] = []  # the reference that each placeholder stands for

    def trace(self, written: Any, expressions: dict[KeyPath, str], values: dict[KeyPath, Any]) -> Environment:
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        OmegaConf.register_resolver(_TRACING_RESOLVER, self._read_variable, replace=True, annotation_validation="off")
        scope = OmegaConf.create(_with_tracing(written))
        references: dict[KeyPath, Reference] = {}
        for path, value in values.items():
            try:
                found = dict(self._references(path, value, _value_at(scope, path)))
            except (OmegaConfBaseException, ValueError):
                # A variable went through another resolver, or names a key: only the expression itself says that.
                found = {path: Reference(expressions[path], value)}
            references |= found
        OmegaConf.clear_resolver(_TRACING_RESOLVER)
        return Environment(self._variables, references)

    def _read_variable(self, name: str, *default: Any) -> str | None:
        if name not in os.environ:
            if not default:
                raise KeyError(name)
            return None if default[0] is None else str(default[0])
        self._variables[name] = os.environ[name]
        self._calls.append(REFERENCE % ",".join([name, *map(self._argument, default)]))
        return f"\ue000{len(self._calls) - 1}\ue000"

    def _argument(self, default: Any) -> str:
        if default is None:
            return "null"
        text = str(default)
        if re.fullmatch(r"[\w./-]+", text, re.ASCII):
            return text
        return "'" + self._spelt_out(text).replace("'", "\\'") + "'"

    def _references(self, path: KeyPath, value: Any, traced: Any) -> Iterator[tuple[KeyPath, Reference]]:
        """Raises ValueError where the placeholders do not account for the value."""
        if traced == value:
            return
        if isinstance(traced, dict) and isinstance(value, dict) and traced.keys() == value.keys():
            for key in value:
                yield from self._references((*path, key), value[key], traced[key])
        elif isinstance(traced, list) and isinstance(value, list):
            for index, pair in enumerate(zip(value, traced, strict=True)):
                yield from self._references((*path, index), *pair)
        elif isinstance(traced, str) and _resolved_alone(self._spelt_out(traced), otherwise=None) == value:
            yield path, Reference(self._spelt_out(traced), value)
        else:
            raise ValueError(path)

    def _spelt_out(self, traced: str) -> str:
        # A backslash before a reference would escape it.
        text = re.sub(r"(\\+)(?=\ue000)", r"\1\1", escape(traced))
        return _PLACEHOLDER.sub(lambda match: self._calls[int(match[1])], text)


def _with_tracing(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tracing(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_tracing(inner) for inner in value]
    if not isinstance(value, str):
        return value
    # An odd number of backslashes before it makes it plain text.
    return re.sub(rf"(?<!\\)((?:\\\\)*){_READS_VARIABLE.pattern}", rf"\1${{{_TRACING_RESOLVER}:", value)


def _value_at(scope: Any, path: KeyPath) -> Any:
    from omegaconf import OmegaConf

    value = scope
    for part in path:
        value = value[part]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _resolved_alone(text: str, otherwise: Any) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return _value_at(OmegaConf.create({"value": text}), ("value",))
    except OmegaConfBaseException:
        return otherwise


def _interpolations(node: Node, path: KeyPath) -> Iterator[tuple[KeyPath, Node]]:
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
