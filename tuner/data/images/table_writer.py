"""Checks a section's images while its rows are tokenised, and writes what image_table.py reads."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from tuner.data.held_out import ROW_IMAGE
from tuner.data.images.image_file import ImageFile
from tuner.data.images.image_table import DATA, FILES, IMAGE, IMAGES, ROW_IMAGES, SPAN, SPANS
from tuner.data.images.placeholders import find_spans
from tuner.data.images.processor import ImageLayout, ImageProcessor
from tuner.data.images.store import DECODING_THREADS
from tuner.data.notes import Place, RowError
from tuner.data.readers.image_rows import images_of
from tuner.data.readers.image_values import Stamp

_ROWS_AHEAD = 8 * DECODING_THREADS
_IMAGES_KEPT = 100_000  # one that comes again after so many others is checked and stored again


class CheckedImage(NamedTuple):
    """It holds no bytes, so that a batch of rows stays small."""

    index_: int  # in the table
    digest: str
    layout: ImageLayout


class ImageTableWriter:
    """It makes no file for a section without images."""

    def __init__(self, processor: ImageProcessor, folder: Path, stack: ExitStack) -> None:
        self._processor, self._folder, self._stack = processor, folder, stack
        self._threads = stack.enter_context(ThreadPoolExecutor(DECODING_THREADS, "tune-images"))
        self._files: dict[str, IO[bytes]] = {}
        self._known: dict[str, Future[ImageLayout] | CheckedImage | str] = {}  # the last: why it is refused
        self._count = self._bytes = 0
        self._digest = xxhash.xxh3_128()

    @property
    def placeholder(self) -> str:
        return self._processor.tokens.replaced

    def record(self) -> dict[str, Any]:
        return {"images": self._count, "images_digest": self._digest.hexdigest()} if self._count else {}

    def watch_file(self, data_file: int, name: str, stamp: Stamp, digest: str | None) -> None:
        self._write(FILES, json.dumps([data_file, name, stamp, digest]).encode() + b"\n")

    def ahead(self, examples: Iterable[tuple[Place, Any]]) -> Iterator[tuple[Place, Any]]:
        """The same examples, or errors. Threads decode the images of the next few."""
        waiting: deque[tuple[Place, Any]] = deque()
        for place, example in examples:
            images = [] if isinstance(example, RowError) else images_of(example)
            for image in images:
                self._start(image)
            if not (images or waiting):
                yield place, example
                continue
            waiting.append((place, example))
            if len(waiting) > _ROWS_AHEAD:
                yield waiting.popleft()
        yield from waiting

    def _start(self, image: ImageFile) -> None:
        if image.digest not in self._known:
            self._processor.check()
            if len(self._known) >= _IMAGES_KEPT:
                self._known = {key: each for key, each in self._known.items() if isinstance(each, Future)}
            self._known[image.digest] = self._threads.submit(self._processor.layout, image)

    def checked(self, image: ImageFile) -> CheckedImage:
        """Raises RowError."""
        self._start(image)
        known = self._known[image.digest]
        if isinstance(known, Future):
            try:
                known = self._add(image, known.result())
            except RowError as error:
                known = str(error)
            self._known[image.digest] = known
        if isinstance(known, str):
            raise RowError(known)
        return known

    def _add(self, image: ImageFile, layout: ImageLayout) -> CheckedImage:
        data_file, content = (
            (image.named[0], json.dumps(image.named[1]).encode()) if image.named else (-1, image.read())
        )
        shape = layout.width, layout.height, layout.tokens, *(layout.grid or (0, 0))
        self._write(IMAGES, np.array((image.digest, *shape, data_file, self._bytes, len(content)), IMAGE).tobytes())
        self._write(DATA, content)
        self._digest.update(image.digest.encode())
        self._count, self._bytes = self._count + 1, self._bytes + len(content)
        return CheckedImage(self._count - 1, image.digest, layout)

    def add_row(self, row: int, images: Sequence[CheckedImage]) -> None:
        self._write(ROW_IMAGES, np.array([(row, int(each.digest[:16], 16)) for each in images], ROW_IMAGE).tobytes())

    def add_sequence(self, sequence: int, tokens: np.ndarray, images: Sequence[CheckedImage]) -> tuple[int, bytes]:
        """How many of its tokens to keep, so that no image is cut; and what the images add to its digest."""
        spans, length = find_spans(tokens, self._processor.token_id, [each.layout.tokens for each in images])
        shown = list(zip(images, spans, strict=False))
        self._write(SPANS, np.array([(sequence, image.index_, *span) for image, span in shown], SPAN).tobytes())
        return length, "".join(image.digest + self._processor.digest for image, _ in shown).encode()

    def _write(self, name: str, content: bytes) -> None:
        if not self._files:
            for each in (IMAGES, DATA, SPANS, ROW_IMAGES, FILES):
                self._files[each] = self._stack.enter_context((self._folder / each).open("wb"))
        self._files[name].write(content)
