"""Importing torch makes a great many objects that last. Searching them for garbage takes a quarter of a short run."""

import gc

_held = False


def hold_garbage_collection() -> None:
    """Only for a process that is ours, and that will call `end_start_up`."""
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
