"""Ends a job that has stopped making progress, such as one in which a rank never joins a collective."""

import faulthandler
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuner.core import process, ranks

SLOW_WORK = 10  # validations, saves and exports get this many timeouts
_TICK = 0.25
_TURN = 3.0  # seconds that the other ranks leave rank 0 to speak first


class Watchdog:
    """A thread on every rank, since the rank that hangs may be unable to run its own."""

    def __init__(self, timeout: float | None, setting: str, logs: Path) -> None:
        self._timeout = timeout
        self._setting = setting
        self._logs = logs
        self._rank = ranks.rank()
        self._may_exit = process.policy().owns_process
        self._watched = ("resuming", SLOW_WORK)

    def watch(self, activity: str, *, slow: bool = False) -> None:
        """Start the clock again, for `activity`."""
        self._watched = (activity, SLOW_WORK if slow else 1)

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()
        if self._timeout is not None:
            threading.Thread(target=self._patrol, args=[self._timeout, done], daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _patrol(self, timeout: float, done: threading.Event) -> None:
        # Ticks are counted, and no clock is read, so that a job that was suspended is not taken for a hung one.
        watched, waited = self._watched, 0.0
        while not done.wait(_TICK):
            watched, waited = self._watched, (waited + _TICK if watched is self._watched else 0.0)
            activity, allowance = watched
            if waited > timeout * allowance:
                self._end(activity, timeout * allowance)
                return

    def _end(self, activity: str, seconds: float) -> None:
        with suppress(OSError), (self._logs / f"hang_rank_{self._rank}.txt").open("w") as file:
            faulthandler.dump_traceback(file)
        time.sleep(1 + _TURN * min(self._rank, 2))  # every rank writes its stacks; the first to exit ends the job
        message = (
            f"\nerror: {activity} has not ended after {seconds:g} s, so a rank is probably hung.\n"
            f"Each rank's stack is in {self._logs}/hang_rank_N.txt. Run the same command again to continue from the "
            f"last checkpoint.\n{self._setting}: raise it if the work really takes that long.\n"
        )
        with suppress(OSError):
            os.write(2, message.encode(errors="replace"))
        if self._may_exit:  # a caller's process is not ours to end
            os._exit(1)
