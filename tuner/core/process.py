"""What a job may do to the process that it runs in. Whoever starts the job decides; by default it is a guest."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@dataclass(frozen=True)
class Policy:
    owns_process: bool = False
    """Whether the job may end the process when it hangs, and keep its signal handlers."""
    started: float | None = None
    """The `time.time()` from which `max_time` counts. None: from when the run begins."""


_GUEST = Policy()
_POLICY: ContextVar[Policy] = ContextVar("policy", default=_GUEST)


def policy() -> Policy:
    return _POLICY.get()


@contextmanager
def under(given: Policy) -> Iterator[None]:
    """The policy for a recipe's calls, which have no argument for it."""
    token = _POLICY.set(given)
    try:
        yield
    finally:
        _POLICY.reset(token)


def stop_signals() -> list[signal.Signals]:
    """Under nohup, a closed terminal is no reason to stop."""
    return [s for s in STOP_SIGNALS if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN]
