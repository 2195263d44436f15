"""Bytes into lines of text, and plain text into documents."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import charset_normalizer

from tuner.data.notes import RowError
from tuner.data.readers import limits

Rows = Iterator[tuple[int, Any]]  # a line number, with a row or the RowError in its place

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SAMPLE_BYTES = 4 << 20
_DOCUMENT_CHARACTERS = 1_000_000  # a longer text is read as several documents, so that memory stays small


def unzipped(raw: IO[bytes]) -> IO[bytes]:
    zipped = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if zipped else raw


def detect_encoding(path: Path) -> str | None:
    """UTF-8, UTF-16 or Windows-1252, judged by the file's first megabytes; None if it is none of them."""
    with path.open("rb") as raw:
        sample = unzipped(raw).read(_SAMPLE_BYTES)
    end = len(sample)
    while len(sample) == _SAMPLE_BYTES and end > 2 and not sample[end - 2 : end].isascii():
        end -= 2  # a sample must not stop inside a character
    # Training data is often code or formulae, so no text is too messy, and bytes that fit UTF-8 are UTF-8.
    matches = charset_normalizer.from_bytes(
        sample[:end], cp_isolation=_ENCODINGS, threshold=float("inf"), preemptive_behaviour=False
    )
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default=None)


def open_text(raw: IO[bytes], encoding: str) -> IO[str]:
    """Bytes that do not decode become surrogates, so that only the row which holds them is refused."""
    text = io.TextIOWrapper(unzipped(raw), encoding, errors="surrogateescape")
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def lines(text: IO[str]) -> Iterator[tuple[int, str | RowError]]:
    """Numbered lines. One past the limit is never held whole."""
    number = 0
    while line := text.readline(limits.MAX_CHARACTERS + 1):
        number += 1
        if len(line) <= limits.MAX_CHARACTERS:
            yield number, line
            continue
        yield number, limits.too_long()
        while line and not line.endswith("\n"):
            line = text.readline(limits.MAX_CHARACTERS)


def read_documents(text: IO[str], unit: str) -> Rows:
    """Plain text as rows of one column: a row for the file, for each paragraph or for each line."""
    held: list[str] = []
    first = characters = 0
    for number, line in lines(text):
        if isinstance(line, RowError):
            yield number, line
            continue
        if held or line.strip():
            first = first if held else number
            held.append(line)
            characters += len(line)
        ends = unit == "line" or (unit == "paragraph" and not line.strip()) or characters > _DOCUMENT_CHARACTERS
        if held and ends:
            yield first, {"text": "".join(held).rstrip()}
            held, characters = [], 0
    if held:
        yield first, {"text": "".join(held).rstrip()}
