"""One data file as numbered rows, by whichever reader suits it."""

import codecs
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import IO

from tuner.config.schema.data import RowsConfig
from tuner.data.notes import RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.arrow_rows import read_parquet
from tuner.data.readers.csv_rows import find_header, read_table
from tuner.data.readers.file_discovery import KINDS, suffix_of
from tuner.data.readers.file_errors import UnreadableFile
from tuner.data.readers.json_rows import parse_json, read_json
from tuner.data.readers.text import UNPACKING_ERRORS, Rows, detect_encoding, lines, open_text, read_documents, unzipped

_HEAD_CHARACTERS = 1 << 18
_OTHER_PROGRAMS = {
    b"\xd0\xcf\x11\xe0": "It is an .xls workbook, or one with a password. Save it as .xlsx, without a password.",
    b"\xfd7zXZ": "It is compressed with xz. Unpack it, or use gzip or zstd.",
    b"BZh91AY": "It is compressed with bzip2. Unpack it, or use gzip or zstd.",
    b"%PDF-": "It is a PDF. Save its text as a .txt file.",
    b"version https://git-lfs": "It is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


class DataFile:
    def __init__(
        self, path: Path, kind: str | None, section: RowsConfig, recognises: Callable[[Iterable[str]], bool]
    ) -> None:
        """`kind` is what the file's name says that it holds: a value of `KINDS`, or None."""
        self.path = path
        self.kind = kind
        self.encoding: str | None = None  # set by reading a text file that is not UTF-8
        self.encoding_notice: str | None = None  # likewise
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
                _check_compression(raw)
                if self.kind == "workbook" or start.startswith(b"PK\x03\x04"):
                    from tuner.data.readers.workbook_rows import read_workbook  # openpyxl is slow to import

                    self.unit = "row"
                    yield from read_workbook(raw, self._section, self._recognises, note)
                elif self.kind == "parquet" or start.startswith(b"PAR1\x15"):
                    self.unit = "row"
                    yield from read_parquet(unzipped(raw))
                else:
                    yield from self._read_text(raw, note)
        except UnicodeError as error:
            raise UnreadableFile(f"It does not decode ({error}). Set KEY.encoding to its encoding.") from None
        except (OSError, *UNPACKING_ERRORS) as error:
            raise UnreadableFile(f"It cannot be read: {getattr(error, 'strerror', None) or error}.") from None

    def _read_text(self, raw: IO[bytes], note: Callable[[str, int], None]) -> Rows:
        encoding = self._section.encoding or detect_encoding(self.path)
        with self.path.open("rb") as other:
            head = open_text(other, encoding).read(_HEAD_CHARACTERS)
        if "\0" in head[:8] or head.count("\0") > len(head) // 10:
            raise UnreadableFile(f"As {encoding}, it is full of zero bytes. If it is text, set KEY.encoding.")
        if not codecs.lookup(encoding).name.startswith("utf-8"):
            self.encoding = encoding
            self.encoding_notice = _encoding_notice(self.path, encoding)
        text = open_text(raw, encoding)

        kind = self.kind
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
            yield from read_table(text, header, self._section.quoting, self._recognises, note)
        elif kind == "text" or self._section.format == "text":
            yield from read_documents(text, self._section.text_unit)
        elif head.strip(" \n\t,;"):
            raise UnreadableFile(
                f"It is neither JSON nor a table with a header. Files are read as {', '.join(KINDS)}; "
                "for plain text, end its name with .txt."
            )


def _check_compression(raw: IO[bytes]) -> None:
    """Unpacking is far quicker than reading rows, so a file that unpacks without end is found before its first row."""
    stream = unzipped(raw)
    if stream is raw:
        return
    start = unpacked = 0
    while block := stream.read(1 << 20):
        unpacked += len(block)
        if unpacked >= limits.COMPRESSION_WINDOW:
            limits.check_compression(raw.tell() - start, unpacked, "If that is right, unpack it first.")
            start, unpacked = raw.tell(), 0
    raw.seek(0)


def _looks_like_json(head: str, kind: str | None) -> bool:
    if kind is None:
        return head.lstrip().startswith(("{", "["))
    try:
        return isinstance(parse_json(head.lstrip().partition("\n")[0]), dict)
    except RowError:
        return "".join(head[:100].split()).startswith(('[{"', '{"'))


def _encoding_notice(path: Path, encoding: str) -> str:
    name = {"cp1252": "Windows-1252 (cp1252)", "utf-16": "UTF-16"}.get(encoding, encoding)
    with path.open("rb") as raw:
        for number, line in islice(lines(open_text(raw, encoding)), 100_000):
            if isinstance(line, str) and not line.isascii():
                first = next(index for index, character in enumerate(line) if not character.isascii())
                shown = excerpt(line[max(0, first - 40) : first + 60].strip(), 120)
                return f"is read as {name}, not UTF-8. If line {number} looks wrong, set KEY.encoding: {shown}"
    return f"is read as {name}, not UTF-8."
