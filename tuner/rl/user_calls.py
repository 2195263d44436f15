"""Calling the user's functions, plain or async, so that neither an error nor a hang gets past the caller."""

import asyncio
import inspect
import random
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

# Not SIGALRM, which reward functions use themselves, as math-verify does.
_INTERRUPT = signal.SIGVTALRM
_REPEAT_S = 0.2  # between interrupts, for a function that swallows them
_LOOP_PATIENCE_S = 1.0


class TimedOut(BaseException):
    """Not an Exception, so that `except Exception` in the function that is interrupted lets it pass."""


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Caller:
    """Plain functions run in turn on the calling thread, where they may use signals. Async ones then run together.

    They share one event loop from call to call, since a client that a function keeps is bound to its first loop.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, calls: Sequence[Callable[[], Any]], timeout: float | None) -> list[Outcome]:
        """An outcome for each call. Each has `timeout` seconds, and after them the error `TimedOut`."""
        outcomes = [_attempt(call, timeout) for call in calls]
        futures = {index: self._start(each.value) for index, each in enumerate(outcomes) if _is_pending(each)}
        late = wait(futures.values(), timeout).not_done
        for index, future in futures.items():
            outcomes[index] = Outcome(error=TimedOut()) if future in late else future.result()
            future.cancel()
        if late and wait([self._start(asyncio.sleep(0))], _LOOP_PATIENCE_S).not_done:
            self.close()  # a function blocks the loop without awaiting, and would hold up all later ones
        return outcomes

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _start(self, awaitable: Awaitable[Any]) -> Future[Outcome]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], name="async functions", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(_awaited(awaitable), self._loop)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Python's, numpy's and torch's global generators, which are put back afterwards.

    A function that draws from them then gives the same values in a resumed run, and changes no draw of the training.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def place_of(error: BaseException) -> str:
    """Such as ` (my_rewards.py, line 12)`: the last line that ran in the file of the function that was called."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def _is_pending(outcome: Outcome) -> bool:
    return inspect.isawaitable(outcome.value)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # which cancels what is left, and closes the loop
        runner.get_loop().run_forever()


async def _awaited(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await awaitable)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return Outcome(error=error)


def _attempt(call: Callable[[], Any], timeout: float | None) -> Outcome:
    """Only the main thread can be interrupted. On another, `step_timeout` is what ends a hang."""
    if timeout is None or threading.current_thread() is not threading.main_thread():
        return _caught(call)
    ended, deadline = threading.Event(), time.monotonic() + timeout

    def interrupt(_: int, frame: Any) -> None:
        # Only inside the call, so that a signal that comes late does no harm.
        if any(each.f_code is _called.__code__ for each, _ in traceback.walk_stack(frame)):
            raise TimedOut

    def watch() -> None:
        delay = timeout
        while not ended.wait(delay):
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            delay = _REPEAT_S

    before = signal.signal(_INTERRUPT, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        outcome = _caught(call)
    finally:
        ended.set()
        watcher.join()
        signal.signal(_INTERRUPT, before)
    swallowed = time.monotonic() > deadline and not isinstance(outcome.error, TimedOut)
    return Outcome(error=TimedOut()) if swallowed else outcome


def _caught(call: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(_called(call))
    except (Exception, SystemExit, TimedOut) as error:
        return Outcome(error=error)


def _called(call: Callable[[], Any]) -> Any:
    """Its frame tells the signal's handler that the user's function is running."""
    result = call()
    return list(result) if isinstance(result, Iterator) else result  # a generator has not run yet
