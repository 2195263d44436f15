"""The user's own Python, named in a config."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tuner.config import given_functions
from tuner.errors import UserError, did_you_mean


def resolve(dotted_name: str, described_key: str) -> Any:
    """Import `package.module.name`, from the working folder too. `described_key` is `cfg.describe(key)`."""
    if given := given_functions.find(dotted_name):
        return given.function
    if dotted_name.startswith("__main__."):
        raise UserError(
            f"{described_key}, a function of the notebook or script that called tuner.train, and no file holds it.\n"
            "Define it again and pass it in a Python call, or move it to my_code.py and name it as my_code.NAME."
        )
    parts = dotted_name.replace(":", ".").split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts) or parts[-2] == "py" or parts[-1] == "py":
        raise UserError(
            f"{described_key}, which is not a dotted name.\n"
            "For `def load` in my_code.py in the working folder, write my_code.load."
        )
    found: Any = import_user_module(parts[0], described_key)
    for depth, part in enumerate(parts[1:], start=1):
        if hasattr(found, part):
            found = getattr(found, part)
        elif hasattr(found, "__path__") and depth < len(parts) - 1:
            found = import_user_module(".".join(parts[: depth + 1]), described_key)
        else:
            owner = ".".join(parts[:depth])
            file = f" ({found.__file__})" if getattr(found, "__file__", None) and depth == 1 else ""
            raise UserError(f"{described_key}, but {owner}{file} has no {part}.{did_you_mean(part, dir(found))}")
    return found


def name_of(function: Any) -> str:
    """As TRL names a reward: a partial by its function, and an object by its class."""
    while not hasattr(function, "__name__") and hasattr(function, "func"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def import_user_module(name: str, described_key: str) -> ModuleType:
    """A missing module is refused. Any other failure is a bug in that module, and keeps its traceback."""
    see_working_folder()
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise UserError(f"{described_key}, which imports {error.name}. That is not installed.") from None
        nearest = did_you_mean(name, [file.stem for file in Path.cwd().glob("*.py")])
        raise UserError(
            f"{described_key}, but there is no module {error.name}, installed or in {Path.cwd()}.{nearest}"
        ) from None


def see_working_folder() -> None:
    """Last on the path, so that a user's `tokenizers.py` cannot hide the library."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
