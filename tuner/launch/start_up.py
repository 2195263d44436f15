"""Settings for the whole process, made as it starts. They are only for a process that is ours."""

import atexit
import gc
import os
import sys

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_held = False


def use_expandable_segments() -> None:
    """Every micro-batch has another length, which fragments a GPU's memory. Call this before torch is imported.

    Workers inherit the variable. A user's own settings for the allocator are left as they are.
    """
    if not any(variable in os.environ for variable in _ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"


def hold_garbage_collection() -> None:
    """Until `end_start_up`. Searching torch's many lasting objects for garbage takes a quarter of a short run."""
    global _held
    _held = True
    gc.disable()


def end_start_up() -> None:
    """Collect garbage again, but never among what exists now: neither between steps nor at exit."""
    global _held
    if _held:
        _held = False
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """triton's bindings report every object that is left at exit as `nanobind: leaked`. Others are spared the wait."""
    if "triton" in sys.modules:
        gc.unfreeze()
