"""How long a run's steps take, and the work between them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Work = Literal["step", "validation", "save", "save of the best model", "export"]


class Stopwatch:
    """In seconds, by this rank's clock."""

    def __init__(self) -> None:
        self.latest: dict[Work, float] = {}
        self.longest: dict[Work, float] = defaultdict(float)
        self._step_began = 0.0

    def start(self) -> None:
        self._step_began = time.perf_counter()

    def end_step(self) -> float:
        """The time since the last step ended, less the work between them."""
        seconds = time.perf_counter() - self._step_began
        self._step_began += seconds
        self._note("step", seconds)
        return seconds

    @contextmanager
    def between_steps(self, work: Work) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self._step_began += seconds
        self._note(work, seconds)

    def _note(self, work: Work, seconds: float) -> None:
        self.latest[work], self.longest[work] = seconds, max(self.longest[work], seconds)
