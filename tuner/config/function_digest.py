"""A hash of a function that has no module of its own, which is the same whenever its definition is run again.

Its pickle would not do: that holds the cell's file name and line numbers, and sets in no fixed order.
"""

import dis
import hashlib
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PLAIN = (bool, int, float, complex, str, bytes, range, PurePath, type(None))


def is_importable(function: Any) -> bool:
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")
    return module != "__main__" and getattr(sys.modules.get(module), name, None) is function


def digest_of(value: Any) -> str:
    return hashlib.sha256(ascii(_outline(value, ())).encode()).hexdigest()


def _outline(value: Any, around: tuple[int, ...]) -> Any:
    """A library's object, such as a client or a model, counts by its class: its state differs from run to run."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, ModuleType):
        return value.__name__
    if is_importable(value):
        return value.__module__, value.__qualname__
    if id(value) in around:  # it refers to itself
        return around.index(id(value))
    inner = [_outline(part, (*around, id(value))) for part in _parts(value)]
    return type(value).__name__, sorted(inner, key=ascii) if isinstance(value, set | frozenset) else inner


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, FunctionType):
        read = {name: value.__globals__.get(name) for name in _globals_read(value.__code__)}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, list(_enclosed(value)), read]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if hasattr(value, "__wrapped__"):  # as by `functools.cache` or `staticmethod`
        return [value.__wrapped__]
    if isinstance(value, type):
        members = {name: each for name, each in vars(value).items() if callable(each) or not name.startswith("__")}
        return [value.__bases__, members]
    if not is_importable(type(value)):
        return [type(value), getattr(value, "__dict__", None)] if type(value).__module__ != "builtins" else []
    # A library's reward, such as those that TRL's functions return, keeps its settings in plain attributes.
    attributes = getattr(value, "__dict__", {}) if callable(value) else {}
    return [type(value), {name: each for name, each in attributes.items() if isinstance(each, _PLAIN)}]


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            yield None
