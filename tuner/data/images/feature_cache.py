"""A frozen tower's features on disk, a file for each image. Any number of ranks and runs may share the folder."""

import logging
import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import xxhash
from filelock import FileLock
from torch import Tensor

from tuner.data.token_cache import cache_folder

log = logging.getLogger("tuner")
_CHECKSUM_BYTES = 16
_SHARE_OF_FREE_SPACE = 0.25  # the checkpoints may need the same disk
_KEPT_AFTER_EVICTION = 0.9  # of the limit, so that the folder is seldom listed


class FeatureCache:
    """When it is full, the files that have gone unused longest make room, but none that was used since the run began.

    Otherwise an epoch that does not fit would push out each image's features just before they are needed again.
    """

    def __init__(self, gib: float) -> None:
        self._asked = int(gib * 2**30)
        self._began = time.time()
        self._limit: int | None = None
        self._takes_more = self._asked > 0

    @property
    def folder(self) -> Path:
        return cache_folder().with_name("features")

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key

    def get(self, key: str) -> Tensor | None:
        """None for a file that is missing or damaged."""
        if not self._asked:
            return None
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if xxhash.xxh3_128_digest(content) != checksum:
            return None
        with suppress(OSError):
            _mark_used(self._path(key))
        return safetensors.torch.load(content)["features"]

    def put(self, key: str, features: Tensor) -> None:
        """A cache that can't be written only costs time, so the run goes on."""
        if not self._takes_more:
            return
        content = safetensors.torch.save({"features": features.detach().cpu().contiguous()})
        path = self._path(key)
        partial = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(xxhash.xxh3_128_digest(content) + content)
            _mark_used(partial)
            with FileLock(self.folder / "lock"):
                # The ranks of a TP group all compute the same image. What is there may also be damaged.
                replaced = path.stat().st_size if path.exists() else 0
                if self._reserve(partial.stat().st_size - replaced):
                    partial.replace(path)
                else:
                    self._stop("is full (vision.cache_gib, and at most a quarter of the disk's free space)")
        except OSError as error:
            self._stop(f"cannot be written: {error.strerror or error}")
        finally:
            with suppress(OSError):
                partial.unlink()

    def _stop(self, reason: str) -> None:
        self._takes_more = False
        log.warning(f"The cache of image features in {self.folder} {reason}. Further images are encoded at each use.")

    def _reserve(self, size: int) -> bool:
        """Under the lock. The total is kept in a file, and is counted afresh whenever it seems too high."""
        total_file = self.folder / "bytes"
        try:
            used = int(total_file.read_text())
        except (OSError, ValueError):
            used = sum(size for _, size, _ in self._files())
        if self._limit is None:
            self._limit = min(self._asked, used + int(_SHARE_OF_FREE_SPACE * shutil.disk_usage(self.folder).free))
        if used + size > self._limit:
            used = self._evict_down_to(int(_KEPT_AFTER_EVICTION * self._limit) - size)
        fits = used + size <= self._limit
        total_file.write_text(str(used + size if fits else used))
        return fits

    def _files(self) -> list[tuple[float, int, Path]]:
        """The time of its last use, the size and the path of each."""
        return [((status := path.stat()).st_mtime, status.st_size, path) for path in self.folder.glob("??/*")]

    def _evict_down_to(self, target: int) -> int:
        for left in self.folder.glob(".*.partial"):  # by a run that was killed
            with suppress(FileNotFoundError):
                if left.stat().st_mtime < self._began - 3600:
                    left.unlink()
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        for last_used, size, path in files:
            if used <= target or last_used >= self._began:
                break
            path.unlink()
            used -= size
        return used


def _mark_used(path: Path) -> None:
    """By our own clock, which a file server's need not agree with."""
    os.utime(path, (now := time.time(), now))
