"""One data file as numbered rows, by whichever reader suits it."""

import codecs
import zlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import IO, Any

from tuner.config.schema.data import RowsConfig
from tuner.data.notes import RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.csv_rows import find_header, read_table
from tuner.data.readers.file_discovery import KINDS, suffix_of
from tuner.data.readers.json_rows import BrokenFile, parse_json, read_json
from tuner.data.readers.text import Rows, detect_encoding, lines, open_text, read_documents, unzipped

_HEAD_CHARACTERS = 1 << 18
_OTHER_PROGRAMS = {
    b"PK\x03\x04": "It is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.",
    b"\xd0\xcf\x11\xe0": "It is an Excel workbook. Save the sheet as CSV.",
    b"\x28\xb5\x2f\xfd": "It is compressed with zstd. Unpack it, or use gzip.",
    b"\xfd7zXZ": "It is compressed with xz. Unpack it, or use gzip.",
    b"BZh91AY": "It is compressed with bzip2. Unpack it, or use gzip.",
    b"%PDF-": "It is a PDF. Save its text as a .txt file.",
    b"version https://git-lfs": "It is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


class UnreadableFile(Exception):
    """No row of a file can be trusted."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class DataFile:
    def __init__(self, path: Path, section: RowsConfig, recognises: Callable[[Iterable[str]], bool]) -> None:
        self.path = path
        self.encoding_notice: str | None = None  # set by reading a file that is not UTF-8
        self.unit = "line"  # what its rows' numbers count; known once the first is read
        self.bytes_read: Callable[[], int] = lambda: 0
        self._section = section
        self._recognises = recognises

    def rows(self, note: Callable[[str, int], None]) -> Rows:
        try:
            with self.path.open("rb") as raw:
                self.bytes_read = lambda: self.path.stat().st_size if raw.closed else raw.tell()
                start = raw.read(32)
                raw.seek(0)
                for magic, cause in _OTHER_PROGRAMS.items():
                    if start.startswith(magic):
                        raise UnreadableFile(cause)
                if KINDS.get(suffix_of(self.path)) == "parquet" or start.startswith(b"PAR1\x15"):
                    self.unit = "row"
                    yield from _read_parquet(unzipped(raw))
                else:
                    yield from self._read_text(raw, note)
        except BrokenFile as error:
            raise UnreadableFile(str(error), error.line) from None
        except UnicodeError as error:
            raise UnreadableFile(f"It does not decode ({error}). Set KEY.encoding to its encoding.") from None
        except (OSError, EOFError, zlib.error) as error:
            raise UnreadableFile(f"It cannot be read: {getattr(error, 'strerror', None) or error}.") from None

    def _read_text(self, raw: IO[bytes], note: Callable[[str, int], None]) -> Rows:
        encoding = self._section.encoding or detect_encoding(self.path)
        if encoding is None:
            raise UnreadableFile("It is not UTF-8, UTF-16 or Windows-1252 text. Set KEY.encoding to its encoding.")
        with self.path.open("rb") as other:
            head = open_text(other, encoding).read(_HEAD_CHARACTERS)
        if "\0" in head[:8] or head.count("\0") > len(head) // 10:
            raise UnreadableFile(
                "It is full of zero bytes. If it is UTF-16 without a byte-order mark, set KEY.encoding=utf-16-le."
            )
        if not codecs.lookup(encoding).name.startswith("utf-8"):
            self.encoding_notice = _encoding_notice(self.path, encoding)
        text = open_text(raw, encoding)

        kind = KINDS.get(suffix_of(self.path))
        delimiter = "\t" if self._section.delimiter == "tab" else self._section.delimiter
        prose = self._section.format == "text" or self._section.text_unit != "file" or suffix_of(self.path) == ".md"
        loose = kind is None or (kind == "text" and (delimiter or not prose))  # the suffix says little
        if kind == "json" or (loose and _looks_like_json(head, kind)):
            self.unit, rows = read_json(text, head, self._recognises)
            yield from rows
            return
        header = find_header(head, delimiter, self._recognises) if kind == "table" or loose else None
        # A spreadsheet saves "Unicode text" as a table in a .txt file.
        if header and (kind == "table" or delimiter or (header.certain and len(header.names) > 1)):
            yield from read_table(text, header, self._recognises, note)
        elif kind == "text" or self._section.format == "text":
            yield from read_documents(text, self._section.text_unit)
        elif head.strip(" \n\t,;"):
            raise UnreadableFile(
                f"It is neither JSON nor a table with a header. Files are read as {', '.join(KINDS)}; "
                "for plain text, set KEY.format=text."
            )


def _looks_like_json(head: str, kind: str | None) -> bool:
    if kind is None:
        return head.lstrip().startswith(("{", "["))
    try:
        return isinstance(parse_json(head.lstrip().partition("\n")[0]), dict)
    except RowError:
        return "".join(head[:100].split()).startswith(('[{"', '{"'))


def _encoding_notice(path: Path, encoding: str) -> str:
    name = {"cp1252": "Windows-1252 (cp1252)", "utf_16": "UTF-16"}.get(encoding, encoding)
    with path.open("rb") as raw:
        for number, line in islice(lines(open_text(raw, encoding)), 100_000):
            if isinstance(line, str) and not line.isascii():
                first = next(index for index, character in enumerate(line) if not character.isascii())
                shown = excerpt(line[max(0, first - 40) : first + 60].strip(), 120)
                return f"is read as {name}, not UTF-8. If line {number} looks wrong, set KEY.encoding: {shown}"
    return f"is read as {name}, not UTF-8."


def _read_parquet(raw: IO[bytes]) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(raw).iter_batches(batch_size=256)
        yield from from_arrow(row for batch in batches for row in batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise UnreadableFile(f"It cannot be read as Parquet: {error}") from None


def from_arrow(rows: Iterable[dict[str, Any]]) -> Rows:
    """Arrow gives each nested object the fields of all the others, as nulls; those are taken out again."""
    for number, row in enumerate(rows, 1):
        try:
            limits.check_size(row)
        except RowError as error:
            yield number, error
        else:
            yield number, {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
