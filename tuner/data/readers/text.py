"""Bytes into lines of text, and plain text into documents."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from tuner.data.notes import RowError
from tuner.data.readers import limits

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACKING_ERRORS = (EOFError, zlib.error, zstd.ZstdError)
Rows = Iterator[tuple[int, Any]]  # a line number, with a row or the RowError in its place

# What spreadsheets and editors save. With every encoding that chardet knows, a short file often fits a rare one best.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp874"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949", "koi8-r", "iso8859-2", "mac-roman"),
)
_ZSTD_STARTS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # the second is that of pzstd
_SAMPLE_BYTES = 4 << 20
_DOCUMENT_CHARACTERS = 1_000_000  # a longer text is read as several documents, so that memory stays small


def unzipped(raw: IO[bytes]) -> IO[bytes]:
    start = raw.read(4)
    raw.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=raw))
    if start in _ZSTD_STARTS:
        return cast(IO[bytes], zstd.ZstdFile(raw))
    return raw


def detect_encoding(path: Path) -> str:
    """The encoding that chardet finds in the file's start."""
    import chardet

    with path.open("rb") as raw:
        start = unzipped(raw).read(_SAMPLE_BYTES + 1)  # the last byte tells chardet that its sample is cut
    found = chardet.detect(start, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"]
    return "utf-8" if encoding is None or encoding == "ascii" else encoding  # None for many control codes, as in logs


def open_text(raw: IO[bytes], encoding: str) -> IO[str]:
    """Bytes that do not decode become surrogates, so that only the row which holds them is refused."""
    text = io.TextIOWrapper(unzipped(raw), encoding, errors="surrogateescape")
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def lines(text: IO[str]) -> Iterator[tuple[int, str | RowError]]:
    """Numbered lines, without the byte-order marks that joined files keep. One past the limit is never held whole."""
    number = 0
    while line := text.readline(limits.MAX_CHARACTERS + 1):
        number += 1
        if len(line) <= limits.MAX_CHARACTERS:
            yield number, line.lstrip("\ufeff")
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
