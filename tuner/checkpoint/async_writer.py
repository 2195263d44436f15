"""Writing checkpoints, one at a time, in the background or not."""

import mmap
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tuner.checkpoint import checkpoint_format
from tuner.checkpoint.dcp_chunks import INDEX, Chunk, write_chunks
from tuner.checkpoint.state_dict import Snapshot
from tuner.core import atomic_files, ranks
from tuner.errors import RunError

T = TypeVar("T")
_NEVER = timedelta(days=7)  # a slow disk must not fail a save; the watchdog ends a hung one


@dataclass(frozen=True)
class SaveJob:
    folder: Path
    snapshot: Snapshot
    manifest: dict[str, Any]  # rank 0's is written
    small_files: Mapping[str, bytes]  # rank 0's are written
    when_whole: Callable[[], None]  # called on rank 0, once the folder is published


class AsyncWriter:
    """Creating one is collective, and so is `save`. Its own group keeps its traffic apart from training's."""

    def __init__(self) -> None:
        self.longest_seconds = 0.0
        self._group = dist.new_group(backend="gloo", timeout=_NEVER) if ranks.world_size() > 1 else None
        self._thread: threading.Thread | None = None
        self._warming: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._buffers: dict[str, Tensor] = {}

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def save(self, job: SaveJob, *, background: bool) -> None:
        """In the background, training is held up only for a copy. Otherwise the live tensors are streamed out."""
        self.wait()
        if not background:
            self._write(job)
            return
        staged = replace(
            job.snapshot, chunks=[self._stage(chunk) for chunk in filter(_has_values, job.snapshot.chunks)]
        )
        self._thread = threading.Thread(target=self._try_write, args=[replace(job, snapshot=staged)], daemon=True)
        self._thread.start()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the save in progress, and raise its failure."""
        for thread in filter(None, (self._warming, self._thread)):
            thread.join(timeout)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def warm_up(self, snapshot: Snapshot) -> None:
        """Touching new memory costs more than the copy, so do that ahead of the first save, while training goes on."""

        def touch() -> None:
            for chunk in filter(_has_values, snapshot.chunks):
                self._buffer_for(chunk).view(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE] = 0

        if self._warming is None and self._thread is None:
            self._warming = threading.Thread(target=touch, daemon=True)
            self._warming.start()

    def release_memory(self) -> None:
        self._buffers.clear()

    def _stage(self, chunk: Chunk) -> Chunk:
        return replace(chunk, values=self._buffer_for(chunk).copy_(chunk.values))

    def _buffer_for(self, chunk: Chunk) -> Tensor:
        values, buffer = chunk.values, self._buffers.get(chunk.name)
        if buffer is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
            memory = torch.from_numpy(np.empty(values.nbytes, np.uint8))  # numpy asks for huge pages; torch doesn't
            buffer = self._buffers[chunk.name] = memory.view(values.dtype).view(values.shape)
        return buffer

    def _try_write(self, job: SaveJob) -> None:
        try:
            self._write(job)
        except BaseException as failure:
            self._failure = failure

    def _write(self, job: SaveJob) -> None:
        started, partial = time.monotonic(), atomic_files.partial_path(job.folder)
        try:
            with atomic_files.writing(job.folder):
                names = write_chunks(partial, job.snapshot.chunks, self._group)
                parts = self._gather(lambda: (_describe_files(partial, names), job.snapshot.entries))
                self._gather(lambda: _publish(job, parts) if ranks.rank() == 0 else None)
        except RunError:
            if ranks.rank() == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - started)

    def _gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result; if a rank's disk failed it, all raise that."""
        outcome: T | OSError
        try:
            outcome = work()
        except OSError as error:
            outcome = error
        outcomes: list[Any] = [outcome] * ranks.world_size()
        if self._group is not None:
            dist.all_gather_object(outcomes, outcome, group=self._group)
        for each in outcomes:
            if isinstance(each, OSError):
                raise each
        return outcomes


def _has_values(chunk: Chunk) -> bool:
    return chunk.values.numel() > 0


def _describe_files(folder: Path, names: list[str]) -> dict[str, Any]:
    return {name: checkpoint_format.describe_file(folder / name) for name in names}


def _publish(job: SaveJob, parts: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    partial = atomic_files.partial_path(job.folder)
    atomic_files.write_files(partial, job.small_files)
    described = _describe_files(partial, [INDEX, *job.small_files])
    state: dict[str, Any] = {}
    for their_files, their_entries in parts:
        described |= their_files
        state |= their_entries
    manifest = {"id": uuid.uuid4().hex, **job.manifest, "files": described}
    if "optimizer" in manifest:
        manifest["optimizer"] = {**manifest["optimizer"], "state": state}
    checkpoint_format.write_manifest(partial, manifest)
    atomic_files.publish(partial, job.folder)
    job.when_whole()
