"""Entries on disk that appear whole or not at all, and that every rank of a machine maps into memory."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from filelock import FileLock, Timeout

from tuner.errors import UserError

log = logging.getLogger("tuner")
_RECORD = "entry.json"


def cache_folder() -> Path:
    return Path(os.environ.get("TUNE_CACHE_DIR") or "~/.cache/tune").expanduser().absolute() / "tokens"


def digest_of(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


@cache
def code_version() -> str:
    """Changes with the code that makes entries, so that an upgrade never meets an older one's tokens."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return digest_of(tokenizers.__version__, [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in sources])


class Entry:
    """A named folder of arrays, with a JSON record. It holds no path, so it means the same on any rank."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def folder(self) -> Path:
        return cache_folder() / self.name

    def is_whole(self) -> bool:
        try:
            sizes = json.loads((self.folder / _RECORD).read_bytes())["sizes"]
            return all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError, KeyError):
            return False

    def record(self) -> Any:
        return json.loads((self.folder / _RECORD).read_bytes())["record"]

    def array(self, name: str, dtype: Any) -> np.ndarray:
        path = self.folder / name
        return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)

    def ensure(self, write: Callable[[Path], Any]) -> None:
        """Unless the entry exists, call `write` with an empty folder; what that returns is the entry's record."""
        if self.is_whole():
            return
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(f"{self.folder}.lock")
            try:
                lock.acquire(timeout=1)
            except Timeout:
                log.info("Waiting for another run that is preparing the same rows.")
                lock.acquire()
            try:
                if not self.is_whole():
                    self._publish(write)
            finally:
                lock.release()
        except OSError as error:
            raise UserError(
                f"The token cache in {cache_folder()} cannot be written: {error.strerror or error}. "
                "Set TUNE_CACHE_DIR to a folder that is yours and has room."
            ) from None

    def _publish(self, write: Callable[[Path], Any]) -> None:
        partial = self.folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
        partial.mkdir()
        try:
            record = write(partial)
            sizes = {}
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                sizes[path.name] = path.stat().st_size
            (partial / _RECORD).write_text(json.dumps({"sizes": sizes, "record": record}))
            shutil.rmtree(self.folder, ignore_errors=True)  # a damaged entry
            partial.rename(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def sizes(self) -> dict[str, int]:
        return json.loads((self.folder / _RECORD).read_bytes())["sizes"]
