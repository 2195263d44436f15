"""A sheet of an Excel workbook, as the table that its cells show."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.xml.functions import iterparse

from tuner.config.schema.data import RowsConfig
from tuner.data.notes import RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.columns import among
from tuner.data.readers.csv_rows import SAMPLE_ROWS, Header, choose_header, named_rows, trimmed
from tuner.data.readers.file_errors import UnreadableFile
from tuner.data.readers.number_formats import UnknownFormat, shown
from tuner.data.readers.text import Rows
from tuner.errors import did_you_mean

# These two built-in formats mean "as the reader's computer writes dates", which a file cannot tell.
_LOCAL_DATES = {14: "yyyy-mm-dd", 22: "yyyy-mm-dd hh:mm"}
_MOST_ROWS = 1_048_576  # of a sheet, in Excel too
Recognises = Callable[[Iterable[str]], bool]


@dataclass
class _Structure:
    """What openpyxl leaves out when it reads a row at a time. Rows and columns count from 1."""

    uncalculated: set[tuple[int, int]] = field(default_factory=set)  # the formulas with no stored value
    merged_until: dict[tuple[int, int], int] = field(default_factory=dict)  # the last row that a merged cell covers


@dataclass
class _SheetRow:
    number: int
    cells: list[str]
    faults: dict[int, str]  # by index into `cells`
    has_local_date: bool


def read_workbook(raw: IO[bytes], keys: RowsConfig, recognises: Recognises, note: Callable[[str, int], None]) -> Rows:
    try:
        archive = zipfile.ZipFile(raw)
        if "xl/workbook.xml" not in archive.namelist():
            raise UnreadableFile("It is a zip archive, not an Excel workbook. Unpack it, or save the sheet as .xlsx.")
        sizes = [sum(getattr(each, size) for each in archive.infolist()) for size in ("compress_size", "file_size")]
        limits.check_compression(sizes[0], sizes[1], "If that is right, save the sheet as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that saving would lose
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True, keep_links=False)
        sheet = _chosen_sheet(book.worksheets, keys.sheet, recognises)
        header = _header(sheet, recognises)
        if header:
            records = _records(_sheet_rows(sheet, _structure(archive, sheet)), header, keys, note)
            yield from named_rows(records, header, note)
    except (zipfile.BadZipFile, SyntaxError, ValueError, LookupError, TypeError) as error:  # SyntaxError: of its XML
        raise UnreadableFile(f"It cannot be read as a workbook ({excerpt(str(error), 120)}). Save it again.") from None


def _chosen_sheet(sheets: list[Any], wanted: str | None, recognises: Recognises) -> Any:
    def listed(some: list[Any]) -> str:
        return ", ".join(repr(sheet.title) for sheet in some)

    if wanted is not None:
        if found := [sheet for sheet in sheets if sheet.title.strip().casefold() == wanted.strip().casefold()]:
            return found[0]
        advice = did_you_mean(wanted, [sheet.title for sheet in sheets])
        raise UnreadableFile(f"KEY.sheet is {wanted!r}, but its sheets are {listed(sheets)}.{advice}")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible" and _sample(sheet)]
    tables = [sheet for sheet in visible if _holds_rows(sheet, recognises)] or visible
    if len(tables) > 1:
        raise UnreadableFile(
            f"Several sheets hold rows: {listed(tables)}. Set KEY.sheet to one. To mix them, list a section for each."
        )
    return (tables or sheets)[0]


def _sample(sheet: Any) -> list[tuple[int, list[str]]]:
    return [(row.number, row.cells) for row in islice(_sheet_rows(sheet, _Structure()), SAMPLE_ROWS)]


def _header(sheet: Any, recognises: Recognises) -> Header | None:
    rows = _sample(sheet)
    width = max((len(cells) for _, cells in rows), default=0)
    return choose_header({"": [(line, cells + [""] * (width - len(cells))) for line, cells in rows]}, recognises)


def _holds_rows(sheet: Any, recognises: Recognises) -> bool:
    """A few lines of notes in one column are no table."""
    header = _header(sheet, recognises)
    if header is None or _sample(sheet)[-1][0] == header.line:
        return False
    names = list(filter(None, header.names))
    return len(names) > 1 or recognises(names)


def _structure(archive: zipfile.ZipFile, sheet: Any) -> _Structure:
    # XlsxWriter, which pandas uses, stores 0 for every formula and asks Excel to calculate on opening.
    zero_is_placeholder = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
    structure, row, column = _Structure(), 0, 0
    with archive.open(sheet._worksheet_path) as source:
        for _, element in iterparse(source):
            namespace, _, tag = element.tag.rpartition("}")
            if tag == "row":
                row, column = int(element.get("r", row + 1)), 0
                for cell in element:
                    column = range_boundaries(cell.get("r"))[0] if cell.get("r") else column + 1
                    if cell.find(f"{namespace}}}f") is not None:
                        stored = cell.findtext(f"{namespace}}}v")
                        is_empty_text = stored == "" and cell.get("t") == "str"
                        if not (stored or is_empty_text) or (stored == "0" and zero_is_placeholder):
                            structure.uncalculated.add((row, column))
                element.clear()
            elif tag == "mergeCell":
                left, top, _, bottom = range_boundaries(element.get("ref"))
                structure.merged_until[top, left] = bottom
    return structure


def _sheet_rows(sheet: Any, structure: _Structure) -> Iterator[_SheetRow]:
    """Those that are not blank. A cell that is merged over several rows counts for each."""
    sheet.reset_dimensions()  # some programs store a wrong size, past which nothing would be read
    merged: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _MOST_ROWS:
            raise UnreadableFile(f"The sheet has more than {_MOST_ROWS:,} rows, the most that is read. Save it as CSV.")
        if len(cells) > limits.MAX_COLUMNS:
            raise UnreadableFile(str(limits.too_wide()), number)
        row = _SheetRow(number, [], {}, False)
        for column, cell in enumerate(cells, 1):
            try:
                text = _text(cell, (number, column) in structure.uncalculated)
            except RowError as error:
                text, row.faults[column - 1] = "?", f"Cell {get_column_letter(column)}{number} {error}"
            row.has_local_date |= cell.data_type == "d" and cell.style_array.numFmtId in _LOCAL_DATES
            row.cells.append(text)
            if (number, column) in structure.merged_until:
                merged[column] = structure.merged_until[number, column], text
        row.cells = trimmed(row.cells)
        if not any(row.cells):
            continue
        merged = {column: each for column, each in merged.items() if each[0] >= number}
        row.cells += [""] * (max(merged, default=0) - len(row.cells))
        for column, (_, text) in merged.items():
            row.cells[column - 1] = trimmed([text])[0]
        yield row


def _text(cell: Any, is_uncalculated: bool) -> str:
    if is_uncalculated:
        raise RowError("has a formula with no stored value. Open the workbook in Excel or LibreOffice, and save it.")
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        raise RowError(f"shows the error {cell.value}. Correct it.")
    format_id, value = cell.style_array.numFmtId, cell.value
    try:
        if isinstance(value, str):
            value = re.sub("\r\n?", "\n", unescape(value))
        elif format_id < BUILTIN_FORMATS_MAX_SIZE and format_id not in BUILTIN_FORMATS:  # East Asian and Thai dates
            raise UnknownFormat
        return shown(value, _LOCAL_DATES.get(format_id) or cell.number_format)
    except (UnknownFormat, ArithmeticError):
        raise RowError(
            "has a number format that is not read, such as a fraction or a date in another language. "
            "Give it a plain format, or save the sheet as CSV."
        ) from None


def _records(
    rows: Iterator[_SheetRow], header: Header, keys: RowsConfig, note: Callable[[str, int], None]
) -> Iterator[tuple[int, list[str] | RowError]]:
    is_read = {*among(keys.columns, header.names), *keys.column_map.values(), keys.group_by} - {""}
    read = {index for index, name in enumerate(header.names) if name in is_read}
    for row in rows:
        faults = [fault for index, fault in row.faults.items() if index in read]
        if faults and row.number == header.line:
            raise UnreadableFile(faults[0])
        if faults:
            yield row.number, RowError(f"{faults[0]} If its column is not needed, list the others in KEY.columns.")
            continue
        if row.has_local_date:
            note("local_date", row.number)
        yield row.number, row.cells + [""] * (len(header.names) - len(row.cells))
