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
from openpyxl.xml.functions import iterparse

from tuner.config.schema.data import RowsConfig
from tuner.data.notes import RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.columns import among, find_column
from tuner.data.readers.csv_rows import SAMPLE_ROWS, Header, choose_header, named_rows, trimmed
from tuner.data.readers.file_errors import UnreadableFile
from tuner.data.readers.number_formats import UnknownFormat, shown
from tuner.data.readers.text import Rows
from tuner.errors import did_you_mean

# These two built-in formats mean "as the reader's computer writes dates", which a file cannot tell.
_LOCAL_DATES = {14: "yyyy-mm-dd", 22: "yyyy-mm-dd hh:mm"}
_ACCOUNTING = 44  # openpyxl's text of this built-in format lacks the semicolons
_FORMATS = _LOCAL_DATES | {_ACCOUNTING: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'}
# Control codes, an underscore, and halves of an emoji. Any other, as in `photo_x1024_b`, is the cell's own text.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff]|[Dd][89A-Fa-f][0-9A-Fa-f]{2})_")
_MOST_ROWS = 1_048_576  # of a sheet, in Excel too
_SAMPLED_UNTIL = 1000  # the last row in which a sheet's sample finds formulas with no stored value
Recognises = Callable[[Iterable[str]], bool]
Sample = list[tuple[int, list[str]]]  # a sheet's first numbered rows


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
        samples = {sheet: _sample(archive, sheet) for sheet in _candidates(book.worksheets, keys.sheet)}
        sheet = _chosen_sheet(samples, recognises)
        header = _header(samples[sheet], recognises)
        if header:
            records = _records(_sheet_rows(sheet, _structure(archive, sheet)), header, keys, note)
            yield from named_rows(records, header, note)
    except (zipfile.BadZipFile, SyntaxError, ValueError, LookupError, TypeError) as error:  # SyntaxError: of its XML
        raise UnreadableFile(f"It cannot be read as a workbook ({excerpt(str(error), 120)}). Save it again.") from None


def _candidates(sheets: list[Any], wanted: str | None) -> list[Any]:
    if wanted is None:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    for sheet in sheets:
        if sheet.title.strip().casefold() == wanted.strip().casefold():
            return [sheet]
    advice = did_you_mean(wanted, [sheet.title for sheet in sheets])
    raise UnreadableFile(f"KEY.sheet is {wanted!r}, but its sheets are {_titles(sheets)}.{advice}")


def _chosen_sheet(samples: dict[Any, Sample], recognises: Recognises) -> Any:
    filled = [sheet for sheet, sample in samples.items() if sample]
    tables = [sheet for sheet in filled if _holds_rows(samples[sheet], recognises)] or filled
    if len(tables) > 1:
        raise UnreadableFile(
            f"Several sheets hold rows: {_titles(tables)}. Set KEY.sheet to one. To mix them, list a section for each."
        )
    return (tables or list(samples))[0]


def _titles(sheets: list[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


def _sample(archive: zipfile.ZipFile, sheet: Any) -> Sample:
    rows = _sheet_rows(sheet, _structure(archive, sheet, _SAMPLED_UNTIL))
    return [(row.number, row.cells) for row in islice(rows, SAMPLE_ROWS)]


def _header(sample: Sample, recognises: Recognises) -> Header | None:
    width = max((len(cells) for _, cells in sample), default=0)
    return choose_header({"": [(line, cells + [""] * (width - len(cells))) for line, cells in sample]}, recognises)


def _holds_rows(sample: Sample, recognises: Recognises) -> bool:
    """A few lines of notes in one column are no table."""
    header = _header(sample, recognises)
    if header is None or sample[-1][0] == header.line:
        return False
    names = list(filter(None, header.names))
    return len(names) > 1 or recognises(names)


def _structure(archive: zipfile.ZipFile, sheet: Any, last_row: int = _MOST_ROWS) -> _Structure:
    # XlsxWriter, which pandas uses, stores 0 for every formula and asks Excel to calculate on opening.
    zero_is_placeholder = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
    structure, row, column = _Structure(), 0, 0
    with archive.open(sheet._worksheet_path) as source:
        for _, element in iterparse(source):
            namespace, _, tag = element.tag.rpartition("}")
            if tag == "row":
                row, column = int(element.get("r", row + 1)), 0
                if row > last_row:
                    break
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
    merged: dict[int, tuple[int, _SheetRow]] = {}  # by index of the column: the last row, and the row with the text
    for number, cells in _numbered_cells(sheet):
        row = _SheetRow(number, [], {}, False)
        for index, cell in enumerate(cells):
            try:
                text = _text(cell, (number, index + 1) in structure.uncalculated)
            except RowError as error:
                text, row.faults[index] = "?", f"Cell {get_column_letter(index + 1)}{number} {error}"
            row.has_local_date |= cell.data_type == "d" and cell.style_array.numFmtId in _LOCAL_DATES
            row.cells.append(text)
            if text.strip() and (number, index + 1) in structure.merged_until:
                merged[index] = structure.merged_until[number, index + 1], row
        row.cells = trimmed(row.cells)
        while row.cells and not row.cells[-1]:  # a colour or a border can reach to the sheet's edge
            row.cells.pop()
        if not row.cells:
            continue
        if len(row.cells) > limits.MAX_COLUMNS:
            raise UnreadableFile(str(limits.too_wide()), number)
        merged = {index: each for index, each in merged.items() if each[0] >= number}
        for index, (_, first) in merged.items():
            row.cells += [""] * (index + 1 - len(row.cells))
            row.cells[index] = first.cells[index]
            if index in first.faults:
                row.faults[index] = first.faults[index]
        yield row


def _numbered_cells(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs store a wrong size, past which nothing would be read
    rows = ((number, cells) for number, cells in enumerate(sheet.iter_rows(), 1) if cells or number > _MOST_ROWS)
    while True:
        with warnings.catch_warnings(action="ignore"):  # about drop-down lists and the like, which saving would lose
            row = next(rows, None)
        if row is None:
            return
        if row[0] > _MOST_ROWS:
            raise UnreadableFile(f"The sheet has more than {_MOST_ROWS:,} rows, the most that is read. Save it as CSV.")
        yield row


def _text(cell: Any, is_uncalculated: bool) -> str:
    if is_uncalculated:
        # Saving alone is not enough: LibreOffice keeps XlsxWriter's zeros, and stores them as calculated.
        raise RowError(
            "has a formula with no stored value. Open the workbook in a spreadsheet program, recalculate it "
            "(in LibreOffice: Data > Calculate > Recalculate Hard), and save it."
        )
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        raise RowError(f"shows the error {cell.value}. Correct it.")
    format_id, value = cell.style_array.numFmtId, cell.value
    try:
        if isinstance(value, str):
            value = re.sub("\r\n?", "\n", _unescaped(value))
        elif format_id < BUILTIN_FORMATS_MAX_SIZE and format_id not in BUILTIN_FORMATS:  # East Asian and Thai dates
            raise UnknownFormat
        return shown(value, _FORMATS.get(format_id) or cell.number_format)
    except (UnknownFormat, ArithmeticError):
        raise RowError(
            "has a number format that is not read, such as a fraction or a date in another language. "
            "Give it a plain format, or save the sheet as CSV."
        ) from None


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    halves = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _records(
    rows: Iterator[_SheetRow], header: Header, keys: RowsConfig, note: Callable[[str, int], None]
) -> Iterator[tuple[int, list[str] | RowError]]:
    advice = "" if keys.transform else " If its column is not needed, list the others in KEY.columns."
    for row in rows:
        faults = [fault for index, fault in row.faults.items() if _may_be_read(index, header, keys)]
        if faults and row.number == header.line:
            raise UnreadableFile(faults[0])
        if faults:
            yield row.number, RowError(faults[0] + advice)
            continue
        if row.has_local_date:
            note("local_date", row.number)
        yield row.number, row.cells + [""] * (len(header.names) - len(row.cells))


def _may_be_read(index: int, header: Header, keys: RowsConfig) -> bool:
    """A transform gets every column. Otherwise, one without a name is read only if a key names it by its number."""
    name = header.names[index] if index < len(header.names) else ""
    named_by_keys = filter(None, [*keys.column_map.values(), keys.group_by])
    is_named = find_column(name or f"column {index + 1}", named_by_keys)
    return bool(keys.transform or is_named or (name and among(keys.columns, [name])))
