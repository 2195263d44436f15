"""Entries on disk that appear whole or not at all, are checked before use, and are mapped into memory by each rank."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from filelock import FileLock, Timeout

from tuner.config.local_paths import local_path
from tuner.core import atomic_files
from tuner.errors import UserError

log = logging.getLogger("tuner")
_MANIFEST = "entry.json"
Manifest = dict[str, Any]  # "record", and under "files" the size and the hash of each


def cache_folder() -> Path:
    folder = os.environ.get("TUNE_CACHE_DIR") or "~/.cache/tune"
    return local_path(folder, f"TUNE_CACHE_DIR is {folder}").absolute() / "tokens"


def digest_of(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def describe_file(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "xxh128": hash_file(path)}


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

    def manifest(self) -> Manifest:
        """Empty if the entry is missing, or the manifest is damaged."""
        stored = atomic_files.read_json(self.folder / _MANIFEST)
        return stored if stored.pop("checksum", None) == digest_of(stored) else {}

    def is_whole(self, expected: Manifest | None = None) -> bool:
        """Whether every byte is as it was written; with `expected`, as that manifest describes it."""
        manifest = self.manifest()
        if not manifest or expected not in (None, manifest):
            return False
        try:
            return all(describe_file(self.folder / name) == stored for name, stored in manifest["files"].items())
        except OSError:
            return False

    def record(self) -> Any:
        return self.manifest()["record"]

    def array(self, name: str, dtype: Any) -> np.ndarray:
        path = self.folder / name
        return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)

    def ensure(self, write: Callable[[Path], Any], expected: Manifest | None = None) -> bool:
        """Unless the entry is whole, call `write` with an empty folder; what that returns is the entry's record.

        Returns whether it did.
        """
        if self.is_whole(expected):
            return False
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(f"{self.folder}.lock")
            try:
                lock.acquire(timeout=1)
            except Timeout:
                log.info("Waiting for another run that is preparing the same rows.")
                lock.acquire()
            try:
                if is_missing := not self.is_whole(expected):
                    self._publish(write)
                return is_missing
            finally:
                lock.release()
        except OSError as error:
            raise UserError(
                f"The token cache in {cache_folder()} cannot be written: {error.strerror or error}. "
                "Set TUNE_CACHE_DIR to a folder that is yours and has room."
            ) from None

    def _publish(self, write: Callable[[Path], Any]) -> None:
        if self.folder.exists():
            log.info("An entry of the token cache is damaged or out of date, so it is made again.")
            atomic_files.remove(self.folder)
        with atomic_files.assembling(self.folder) as partial:
            record = json.loads(json.dumps(write(partial)))  # as it will be read back
            manifest = {"files": {path.name: describe_file(path) for path in partial.iterdir()}, "record": record}
            (partial / _MANIFEST).write_text(json.dumps(manifest | {"checksum": digest_of(manifest)}))
            atomic_files.publish(partial, self.folder)
