"""What recipes import. Every other name in the package is private.

Names load on first use, so that commands which need no torch start at once.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner._public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # `from tuner import errors` asks for the attribute before it imports the module, and must not load torch.
    if name == "__all__" or not (name.startswith("_") or find_spec(f"tuner.{name}")):
        public = import_module("tuner._public")
        if name == "__all__" or name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module 'tuner' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(import_module("tuner._public").__all__)
