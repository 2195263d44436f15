"""The thread that keeps a mirror up to date, so that training never waits for the store."""

import logging
import threading
import time
from pathlib import Path

from tuner.core.store import Store
from tuner.errors import RunError
from tuner.run.mirror.index import TakenOver
from tuner.run.mirror.upload import Upload

log = logging.getLogger("tuner")

_INTERVAL_S = 60.0  # between uploads of the logs
_IDLE_SHARE = 20  # logs are sent whole, so long ones wait this many times as long as they took
_PAUSES_S = (1.0, 4.0, 15.0)  # before each further try. At the end of a launch there are no more tries than these
_SILENT_S = 2.0  # a longer wait is announced
_SLOW_LINK = 50e6  # bytes a second, assumed until an upload has been timed


class Uploader:
    """On rank 0."""

    def __init__(self, upload: Upload, store: Store, root: Path) -> None:
        self._upload, self._store, self._root = upload, store, root
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        self._wake, self._ending = threading.Event(), threading.Event()
        self._failure: Exception | None = None
        self._longest_seconds = 0.0
        self.discard = upload.discard

    def start(self) -> None:
        """Once the folder is this launch's."""
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def seconds_for(self, checkpoint_bytes: int) -> float:
        """How long a last upload may take."""
        return self._longest_seconds or checkpoint_bytes / _SLOW_LINK

    def finish(self, patience: float | None) -> None:
        """Wait until the mirror has everything.

        Raises:
            RunError: It has not.
        """
        if self._thread.ident is None:
            return
        self._ending.set()
        self.wake()
        shown = self._store.shown
        self._thread.join(_SILENT_S)
        if self._thread.is_alive():
            log.info(f"Waiting for the last upload to {shown}.")
            self._thread.join(patience)
        if isinstance(self._failure, TakenOver):
            raise RunError(
                f"another launch took over {shown}, so this one's later results are only in {self._root}.\n"
                "To keep them, run the same command again with a new sync_to."
            )
        if self._thread.is_alive() or self._failure:
            cause = self._store.cause(self._failure) if self._failure else f"it has not ended after {patience:g} s"
            raise RunError(
                f"the last upload to {shown} failed: {cause}.\n"
                f"Everything is saved in {self._root}. Run the same command again on this machine to complete it."
            )
        log.info(f"{shown} is up to date.")

    def _keep_up(self) -> None:
        failures = last_tries = 0
        while True:
            is_last = self._ending.is_set()
            self._wake.clear()
            began = time.monotonic()
            sent = self._try_update()
            seconds = time.monotonic() - began
            if isinstance(self._failure, TakenOver):
                return
            if sent:  # there may be more
                self._longest_seconds = max(self._longest_seconds, seconds)
                continue
            if is_last:
                if self._failure is None or last_tries == len(_PAUSES_S):
                    return
                time.sleep(_PAUSES_S[last_tries])
                last_tries += 1
                continue
            failures = failures + 1 if self._failure else 0
            pause = _PAUSES_S[failures - 1] if 0 < failures <= len(_PAUSES_S) else _INTERVAL_S
            if not failures:
                pause = max(pause, _IDLE_SHARE * seconds)
            if not self._ending.is_set():
                self._wake.wait(pause)

    def _try_update(self) -> list[str]:
        shown = self._store.shown
        try:
            sent = self._upload.update()
        except Exception as error:  # whatever the driver raises, training goes on
            if isinstance(error, TakenOver):
                log.warning(f"Another launch has taken over {shown}, so this one uploads nothing more.")
            elif self._failure is None:
                log.warning(f"An upload to {shown} failed, and will be tried again: {self._store.cause(error)}.")
            self._failure = error
            return []
        if sent:
            log.info(f"Uploaded {', '.join(sent)} to {shown}.")
        elif self._failure:
            log.info(f"Uploads to {shown} work again.")
        self._failure = None
        return sent
