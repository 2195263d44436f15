"""Settings of the operating system that make training on CPU faster or leaner, and change no result."""

import ctypes
import os
import platform
from contextlib import suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def tune_allocator(lean: bool) -> None:
    """Faulting freed memory in again takes a tenth of a step. Keeping it leaves holes, which cost as much memory."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if lean:
        mallopt(_M_MMAP_THRESHOLD, 2**20)
    else:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def share_cores_politely() -> None:
    """For threads started from here on. Otherwise gloo's poller preempts a lock's holder and spins on the lock."""
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):  # some sandboxes forbid it; it only affects speed
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
