"""Settings of the operating system that make training on CPU faster or leaner, and change no result."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
# glibc can't say what its settings are. Left alone, they rise to these as a process frees large blocks.
_USUAL_ALLOCATOR = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}


@contextmanager
def cpu_training_settings(save_memory: bool, several_ranks: bool) -> Iterator[None]:
    """Afterwards the process has its scheduling policy and the usual allocator again, and gives back freed memory."""
    with ExitStack() as undo:
        if platform.libc_ver()[0] == "glibc":
            undo.callback(_reset_allocator)
            tune_allocator(save_memory)
        if several_ranks and hasattr(os, "SCHED_BATCH"):
            undo.callback(_set_scheduler, os.sched_getscheduler(0), os.sched_getparam(0).sched_priority)
            share_cores_politely()
        yield


def tune_allocator(save_memory: bool) -> None:
    """Faulting freed memory in again takes a tenth of a step. Keeping it leaves holes, which cost as much memory."""
    mallopt = ctypes.CDLL(None).mallopt
    if save_memory:
        mallopt(_M_MMAP_THRESHOLD, 2**20)
    else:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _reset_allocator() -> None:
    libc = ctypes.CDLL(None)
    for setting, value in _USUAL_ALLOCATOR.items():
        libc.mallopt(setting, value)
    libc.malloc_trim(0)


def share_cores_politely() -> None:
    """For threads started from here on. Otherwise gloo's poller preempts a lock's holder and spins on the lock."""
    if hasattr(os, "SCHED_BATCH"):
        _set_scheduler(os.SCHED_BATCH, 0)


def _set_scheduler(policy: int, priority: int) -> None:
    with suppress(OSError):  # some sandboxes forbid it; it only affects speed
        os.sched_setscheduler(0, policy, os.sched_param(priority))
