"""Reading the next tensors of a model's files into the page cache, while the present one is sent to the ranks.

One thread that faults in mapped pages gets a small part of what a disk array or a network file system can deliver.
"""

import json
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_THREADS = 8
_PIECE = 2**25  # bytes that a thread reads in one go
_BUFFER = 2**20
_MOST_AHEAD = 2**32  # bytes


class ByteRange(NamedTuple):
    turn: int
    path: Path
    start: int
    size: int


def read_ahead(turns: Sequence[Sequence[tuple[Path, str]]]) -> Generator[None, None, None]:
    """Each turn needs some tensors, given by file and name. Advance this before each turn, and close it at the end."""
    window = min(_MOST_AHEAD, psutil.virtual_memory().available // 8)  # more would evict what is not used yet
    waiting, started, ahead = deque(_pieces(turns)), deque[ByteRange](), 0
    pool = ThreadPoolExecutor(_THREADS, "read_ahead")
    try:
        for turn in range(len(turns)):
            while started and started[0].turn < turn:
                ahead -= started.popleft().size
            while waiting and (waiting[0].turn <= turn or ahead + waiting[0].size <= window):
                started.append(piece := waiting.popleft())
                ahead += piece.size
                pool.submit(_read, piece)
            yield
    finally:
        pool.shutdown(cancel_futures=True)


def _pieces(turns: Sequence[Sequence[tuple[Path, str]]]) -> Iterator[ByteRange]:
    header_of = cache(_header)
    for turn, tensors in enumerate(turns):
        for path, name in tensors:
            data_start, header = header_of(path) if path.suffix == ".safetensors" else (0, {})
            start, stop = header[name]["data_offsets"] if name in header else (0, 0)
            for offset in range(start, stop, _PIECE):
                yield ByteRange(turn, path, data_start + offset, min(_PIECE, stop - offset))


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry. The safetensors library has checked it, but hides the offsets."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length, json.loads(file.read(length))


def _read(piece: ByteRange) -> None:
    buffer = memoryview(bytearray(min(_BUFFER, piece.size)))
    with suppress(OSError), piece.path.open("rb", buffering=0) as file:  # the real read will report a fault
        file.seek(piece.start)
        for done in range(0, piece.size, len(buffer)):
            file.readinto(buffer[: piece.size - done])
