"""What a job may do to the process that it runs in. Whoever starts the job decides; by default it is a guest."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    owns_process: bool = False
    """Whether the job may end the process when it hangs, retune its allocator, and keep its signal handlers."""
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
