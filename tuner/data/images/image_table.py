"""A section's images as they lie in the token cache. Embedded ones are copied there, and files stay where they are."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tuner.core.images import ImageSpan
from tuner.data.held_out import ROW_IMAGE
from tuner.data.images.image_file import ImageFile
from tuner.data.images.store import ImageStore
from tuner.data.notes import RowError
from tuner.data.readers.image_values import hash_image, path_of, stamp_of
from tuner.data.token_cache import Entry

# The entry's files. FILES has a line for each path that was looked for, found or not.
IMAGES, DATA, SPANS, ROW_IMAGES, FILES = "images", "image_data", "image_spans", "row_images", "image_files"
# `start` and `size` say where DATA holds its bytes; or, if it has a `data_file`, its path as the row gives it.
IMAGE = np.dtype(
    [
        ("digest", "S32"),
        *((name, "<i4") for name in ("width", "height", "tokens", "rows", "columns", "data_file")),
        *((name, "<i8") for name in ("start", "size")),
    ]
)
SPAN = np.dtype([(name, "<u4") for name in ("sequence", "image", "start", "stop")])  # in the sequences' order
_FILES_AT_A_TIME = 4096
_THREADS = 16  # they wait for a file system, which may be a remote one


@dataclass
class ImageTable:
    """Small enough to send to every rank."""

    entry: Entry
    store: ImageStore
    folders: Sequence[Path]  # for each data file, where its relative paths start
    copies: Entry | None = None  # of the files, where some machine of the job lacks them

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def images(self) -> np.ndarray:
        return self.entry.array(IMAGES, IMAGE)

    @cached_property
    def spans(self) -> np.ndarray:
        return self.entry.array(SPANS, SPAN)

    @cached_property
    def row_images(self) -> np.ndarray:
        return self.entry.array(ROW_IMAGES, ROW_IMAGE)

    @cached_property
    def _data(self) -> np.ndarray:
        return self.entry.array(DATA, np.uint8)

    def spans_of(self, sequence: int) -> np.ndarray:
        sequences = self.spans["sequence"]  # numpy's own search would first copy this strided view
        return self.spans[bisect_left(sequences, sequence) : bisect_left(sequences, sequence + 1)]

    def image_spans(self, sequence: int) -> tuple[ImageSpan, ...]:
        found = []
        for _, index, start, stop in self.spans_of(sequence).tolist():
            grid = int(self.images["rows"][index]), int(self.images["columns"][index])
            found.append(ImageSpan(self.store.picture(self.file(index), grid if all(grid) else None), start, stop))
        return tuple(found)

    def first_images(self, sequences: np.ndarray) -> np.ndarray:
        """For each of these sequences, a number above 0 that stands for its first image; 0 if it has none."""
        if not len(self.spans):
            return np.zeros(len(sequences), np.int64)
        spans = self.spans[np.minimum(self.spans["sequence"].searchsorted(sequences), len(self.spans) - 1)]
        return np.where(spans["sequence"] == sequences, spans["image"].astype(np.int64) + 1, 0)

    def file(self, index: int) -> ImageFile:
        image = self.images[index]
        digest, start, size = image["digest"].decode(), int(image["start"]), int(image["size"])
        if image["data_file"] < 0:
            return ImageFile(digest, "(embedded)", self.entry.folder / DATA, (start, size))
        path = path_of(self.folders[image["data_file"]], json.loads(self._data[start : start + size].tobytes()))
        if self.copies is None:
            return ImageFile(digest, str(path), path)
        start, stop = self.copies.array("bounds", "<i8")[index : index + 2].tolist()
        return ImageFile(digest, str(path), self.copies.folder / DATA, (start, stop - start))


def changed_files(entry: Entry, folders: Sequence[Path]) -> str | None:
    """None if every image file is as the entry found it; else a hash of how they differ.

    The token cache's key covers only the data files. An image is hashed again only if its size or times have changed.
    """
    if not (entry.folder / FILES).exists():
        return None

    def change(line: bytes) -> str:
        data_file, name, stamp, digest = json.loads(line)
        path = path_of(folders[data_file], name)
        if digest and stamp and stamp == stamp_of(path):
            return ""
        try:
            now = hash_image(path)
        except RowError:
            now = None
        return "" if now == digest else json.dumps([data_file, name, now])

    changes, has_changed = xxhash.xxh3_128(), False
    with (entry.folder / FILES).open("rb") as lines, ThreadPoolExecutor(_THREADS) as threads:
        while chunk := list(islice(lines, _FILES_AT_A_TIME)):
            shares = (chunk[thread::_THREADS] for thread in range(_THREADS))
            found = "".join(threads.map(lambda share: "".join(map(change, share)), shares))
            changes.update(found.encode())
            has_changed |= bool(found)
    return changes.hexdigest() if has_changed else None
