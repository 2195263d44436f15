"""Reasons to stop at the end of a step: a signal, or the approach of `max_time`."""

import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TypeVar

from tuner.core import process, ranks

OUT_OF_TIME = signal.SIGALRM  # never sent; it gives `max_time` an exit status of its own

_SLOW_DISK = 100e6  # bytes a second for each rank, assumed until a save has been timed
_MARGIN = 1.5

T = TypeVar("T")


class Interrupted(Exception):
    """A signal cut a pass over held-out rows short."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@contextmanager
def ignoring_stop_signals() -> Iterator[None]:
    """Around the last work of a launch, which is what a stop would ask for anyway. A caller's process keeps its own."""
    is_ours = process.policy().owns_process and threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, signal.SIG_IGN) for number in process.stop_signals() if is_ours}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class StopRequest:
    """This rank's own reason to stop. The run has the ranks agree."""

    def __init__(self, max_seconds: float | None, checkpoint_bytes: int) -> None:
        self._received = 0
        self._max_seconds = max_seconds
        self._policy = process.policy()
        self._launched = time.monotonic() - (time.time() - (self._policy.started or time.time()))
        self._guessed_save_seconds = checkpoint_bytes / ranks.world_size() / _SLOW_DISK

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to that one alone
            yield
            return
        before = {number: signal.signal(number, self._note) for number in process.stop_signals()}
        try:
            yield
        finally:
            # In a process of our own, a repeat of the signal must not cut the way out short.
            if not (self._received and self._policy.owns_process):
                for number, handler in before.items():
                    signal.signal(number, handler)

    def until_signalled(self, items: Iterable[T]) -> Iterator[T]:
        """Raises Interrupted on every rank, before the same item, once any rank has had a signal. Collective."""
        for item in items:
            if number := max(ranks.from_all_ranks(self._received)):
                raise Interrupted(number)
            yield item

    def reason(self, step_seconds: float, save_seconds: float) -> int:
        """A signal's number, or 0. Time is up when another step and a save might not fit."""
        if self._received or self._max_seconds is None:
            return self._received
        reserve = _MARGIN * (step_seconds + (save_seconds or self._guessed_save_seconds))
        return OUT_OF_TIME if time.monotonic() - self._launched + reserve >= self._max_seconds else 0

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._received and ranks.rank() == 0:
            # Not through logging, which may be what was interrupted. The terminal may be gone, too.
            with suppress(OSError):
                os.write(2, f"\n{signal.Signals(number).name}: saving at the end of this step.\n".encode())
        self._received = self._received or number
