"""What scripts and recipes import. Every other name in the package is private.

Names load on first use, so that whatever needs no torch starts at once.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner._public import *  # noqa: F403
    from tuner.api.functions import evaluate, generate, load_config, train  # noqa: F401
    from tuner.api.result import Result  # noqa: F401
    from tuner.errors import RunError  # noqa: F401

# The names that load without torch, each with its module. The rest are in _public.
_WITHOUT_TORCH = {
    "Answer": "tuner.generation.answer",
    "Config": "tuner.config.schema",
    "Result": "tuner.api.result",
    "RunError": "tuner.errors",
    "UserError": "tuner.errors",
    "evaluate": "tuner.api.functions",
    "generate": "tuner.api.functions",
    "load_config": "tuner.api.functions",
    "train": "tuner.api.functions",
}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name in _WITHOUT_TORCH:
        return getattr(import_module(_WITHOUT_TORCH[name]), name)
    # `from tuner import errors` asks for the attribute before it imports the module, and must not load torch.
    if not (name.startswith("_") or find_spec(f"tuner.{name}")):
        public = import_module("tuner._public")
        if name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module 'tuner' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*import_module("tuner._public").__all__, *_WITHOUT_TORCH})
