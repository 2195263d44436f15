"""The torch profiler, over a few steps of each launch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from tuner.config.schema.run import ProfilerConfig
from tuner.core import atomic_files, ranks
from tuner.errors import UserError

log = logging.getLogger("tuner")


class Profiler:
    def __init__(self, settings: ProfilerConfig | None, logs: Path, step: int, total_steps: int) -> None:
        self._settings = settings if settings and settings.enabled else None
        self._folder = logs / "profile"
        self._recording: profiler.profile | None = None
        self._first = step + 1 + (settings.wait_steps if settings else 0)
        self._last = self._first
        # Only a first launch is refused: the same command must always be able to finish a run.
        if self._settings and not step and self._first > total_steps:
            raise UserError(
                f"profiler.wait_steps is {self._settings.wait_steps}, but the run has only {total_steps} steps, so "
                "nothing would be recorded.\nLower it, or set profiler=null."
            )

    @contextmanager
    def available(self) -> Iterator[None]:
        """A run that ends early, or fails, still leaves what was recorded."""
        try:
            yield
        finally:
            self._write()

    def begin_step(self, step: int) -> None:
        if self._settings and step == self._first:
            self._recording = profiler.profile(
                record_shapes=self._settings.record_shapes,
                profile_memory=self._settings.profile_memory,
                with_stack=self._settings.with_stack,
            )
            self._recording.start()

    def end_step(self, step: int) -> None:
        self._last = step
        if self._settings and step == self._first + self._settings.active_steps - 1:
            self._write()

    def _write(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        recording.stop()
        path = self._folder / f"steps_{self._first}-{max(self._first, self._last)}_rank_{ranks.rank()}.json"
        with atomic_files.writing(path):
            self._folder.mkdir(exist_ok=True)
            recording.export_chrome_trace(str(path))
        log.info(f"Wrote a trace for each rank to {self._folder}.")
