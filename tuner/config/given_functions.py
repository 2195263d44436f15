"""Functions that a Python call is given and its job could not import: a notebook's, a script's, or a closure.

In the config, each is a name in `__main__`. The functions go to the job through its private folder, and never into the
run's: they may hold secrets, and opening a run must not run code.
"""

import os
import pickle
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tuner.config.function_digest import digest_of, is_importable
from tuner.config.tree import Node
from tuner.errors import UserError

FILE_VARIABLE = "TUNE_GIVEN_FUNCTIONS"  # names the file that `pack` made
_PREFIX = "__main__."
_named: dict[str, Any] = {}  # in the caller, so that a `Config` or a `Result` can start a further job


class Given(NamedTuple):
    function: Any
    digest: str  # of its code, and of the values that it reads


def dotted_name(function: Any, key: str, name: str) -> str:
    """What stands for the function in a config. `name` is the function's own."""
    if is_importable(function):
        return f"{function.__module__}.{function.__qualname__}"
    if getattr(sys.modules["__main__"], name, None) is not function:  # others may have its name, as lambdas do
        word = re.sub(r"\W", "", name)
        name = f"{word}_{digest_of([key, function])[:8]}"
    _named[_PREFIX + name] = function
    return _PREFIX + name


def pack(tree: Node) -> bytes:
    """The functions that a config names, in one pickle so that they go on sharing their variables. Empty if none."""
    given = {name: found for name in _names_in(tree) if (found := find(name))}
    if not given:
        return b""
    import cloudpickle

    for name, each in given.items():  # one at a time, to name the one that fails
        try:
            with Path(os.devnull).open("wb") as nowhere:
                cloudpickle.dump(each.function, nowhere)
        except Exception as error:  # an object's own __reduce__ may raise anything
            raise UserError(
                f"{name.removeprefix(_PREFIX)} cannot be sent to the job's process: {error}.\nIt uses something like "
                "an open file or a client. Make that inside the function, or move both to a module of their own."
            ) from None
    return cloudpickle.dumps(given)


def find(name: str) -> Given | None:
    """None for a name that is not one of these, or that this job was not given."""
    if not name.startswith(_PREFIX):
        return None
    if FILE_VARIABLE in os.environ:
        return _received(os.environ[FILE_VARIABLE]).get(name)
    # A notebook's newest definition counts, also after its kernel was restarted.
    function = getattr(sys.modules["__main__"], name.removeprefix(_PREFIX), _named.get(name))
    return Given(function, digest_of(function)) if callable(function) else None


@cache
def _received(path: str) -> dict[str, Given]:
    return pickle.loads(Path(path).read_bytes())


def _names_in(node: Node) -> Iterator[str]:
    if isinstance(node.value, str):
        yield node.value
    elif isinstance(node.value, dict | list):
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from _names_in(child)
