"""What recipes import. Every other name in the package is private.

Names load on first use, so that commands which need no torch start at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner._public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and name not in _LAYERS:
        public = import_module("tuner._public")
        if name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module 'tuner' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(import_module("tuner._public").__all__)


# `from tuner import errors` asks for the attribute before it imports the module.
_LAYERS = {"checkpoint", "cli", "config", "core", "data", "errors", "models", "objectives", "parallel", "training"}
_LAYERS |= {"evaluation", "rehearsal", "transforms"}
