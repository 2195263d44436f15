"""The code of a run's rewards and tools. It decides what is trained, so a resume compares it."""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tuner.config import Config, given_functions
from tuner.config.components import resolve


def function_sources(cfg: Config) -> Iterator[tuple[str, str, str]]:
    """Each function's key, its dotted name, and Python text that changes when it does. A score has none."""
    for kind in ("rewards", "tools"):
        for index, name in enumerate(getattr(cfg.grpo, kind, ())):
            key = f"grpo.{kind}.{index}"
            if given := given_functions.find(name):
                yield key, name, f"digest = {given.digest!r}"
            elif not (name.isidentifier() or name.startswith("field.")):
                yield key, name, _source(name, cfg.describe(key))


def _source(dotted_name: str, described: str) -> str:
    """From the module that it is named in, and from the one that defines it if that is another."""
    function = inspect.unwrap(resolve(dotted_name, described))
    parts = dotted_name.replace(":", ".").split(".")
    depth = max(depth for depth in range(1, len(parts)) if ".".join(parts[:depth]) in sys.modules)
    places = {(".".join(parts[:depth]), parts[depth])}
    if inspect.isfunction(function):
        places.add((function.__module__, function.__qualname__.partition(".")[0]))
    return "\n".join(_statements_behind(*place) for place in sorted(places))


def _statements_behind(module: str, name: str) -> str:
    """Those of a module that give the name its value, with all that they use there. Its other functions may change."""
    statements: list[ast.stmt] = []
    with suppress(OSError, SyntaxError, ValueError):  # a compiled module has no source
        statements = ast.parse(Path(getattr(sys.modules.get(module), "__file__", None) or "").read_bytes()).body
    set_by = [_names_set(statement) for statement in statements]
    needed, kept = {name}, set[int]()
    while found := {index for index, names in enumerate(set_by) if names & needed} - kept:
        kept |= found
        needed |= {name for index in found for name in _names_in(statements[index])}
    return "\n".join(ast.unparse(statements[index]) for index in sorted(kept))


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _names_set(node: ast.AST) -> set[str]:
    """Or changed, as `TABLE` is by `TABLE["a"] = 1` and by `TABLE.update(a=1)`."""
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias(name=name, asname=alias):
            return {alias or name.partition(".")[0]}
        case ast.Name(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return _names_in(node)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return _names_in(owner)
    return {name for child in ast.iter_child_nodes(node) for name in _names_set(child)}
