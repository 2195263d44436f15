"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, zip_longest
from typing import IO, Any, NamedTuple

from tuner.data.notes import RowError, counted
from tuner.data.readers import limits
from tuner.data.readers.file_errors import UnreadableFile
from tuner.data.readers.text import Rows, lines

_DELIMITERS = ",;\t|"
SAMPLE_ROWS = 40
_LINES_AFTER_STRAY_QUOTE = 100_000  # in which a quoted cell is still looked for
_UNCLOSED = 'A cell opens with a quote and does not end with one. Inside a quoted cell, write " as "".'


class Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]
    certain: bool  # it names columns that we know, and most rows after it have as many cells


class Record(NamedTuple):
    line: int  # on which it starts
    cells: list[str] | RowError
    written: list[tuple[int, Any]]  # its numbered lines, as the file has them


def find_header(head: str, delimiters: str | None, recognises: Callable[[Iterable[str]], bool]) -> Header | None:
    samples: dict[str, list[tuple[int, list[str]]]] = {}
    for delimiter in delimiters or _DELIMITERS:
        rows = samples[delimiter] = []
        for line, cells, written in islice(_records(io.StringIO(head), delimiter), SAMPLE_ROWS):
            if isinstance(cells, list):
                rows.append((line, cells))
            elif delimiter == "\t":  # it may have no quoting
                rows.append((line, trimmed(str(written[0][1]).split("\t"))))
    return choose_header(samples, recognises)


def choose_header(
    samples: Mapping[str, list[tuple[int, list[str]]]], recognises: Callable[[Iterable[str]], bool]
) -> Header | None:
    """The first row that names columns we know; failing that, the first that is as wide as most rows.

    `samples` has a table's first numbered rows, as each possible delimiter splits them.
    """
    candidates = []
    for delimiter, rows in samples.items():
        if not rows:
            continue
        widths = Counter(_filled(cells) for _, cells in rows)
        usual = max(widths, key=lambda width: (widths[width], width))
        first_wide = next(row for row in rows if _filled(row[1]) >= usual or _follows_index(row[1], usual))
        known = [
            row
            for row in rows
            if recognises(filter(None, row[1]))
            # One cell that says "text" or "chat" could as well be a title, or a label in the data.
            and (usual == 1 or row is first_wide or not any(recognises([cell]) for cell in row[1]))
        ]
        line, names = known[0] if known else first_wide
        rank = (bool(known), len(names) > 1, widths[usual] / len(rows), _filled(names))
        fitting = [len(cells) == len(names) for number, cells in rows if number > line]
        candidates.append((rank, Header(delimiter, line, names, bool(known) and 2 * sum(fitting) > len(fitting))))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def read_table(
    text: IO[str],
    header: Header,
    quoting: bool | None,
    recognises: Callable[[Iterable[str]], bool],
    note: Callable[[str, int], None],
) -> Rows:
    if len(header.names) > limits.MAX_COLUMNS:
        raise UnreadableFile(str(limits.too_wide()), header.line)
    is_quoted = (header.delimiter != "\t" or _quotes_cells(text, len(header.names))) if quoting is None else quoting

    def misfit(cells: list[str], names: list[str]) -> RowError | None:
        if any(cells[len(names) :]):
            return _ragged(cells, header, repr(header.delimiter), is_quoted)
        if len(cells) < len(names) and not recognises(names[: len(cells)]) and recognises(names):
            return _ragged(cells, header, "a line break", is_quoted)
        return None

    records = ((line, cells) for line, cells, _ in _records(text, header.delimiter, is_quoted))
    yield from named_rows(records, header, note, misfit)


def named_rows(
    records: Iterable[tuple[int, list[str] | RowError]],
    header: Header,
    note: Callable[[str, int], None],
    misfit: Callable[[list[str], list[str]], RowError | None] = lambda cells, names: None,
) -> Rows:
    """The rows below the header, by column. `misfit` refuses cells that do not line up with the names."""
    names = header.names
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    spellings = sorted(name.casefold() for name in names)
    opening = set(spellings)
    for line, cells in records:
        if line <= header.line:
            if line < header.line:
                note("title", line)
        elif isinstance(cells, RowError):
            yield line, cells
        elif cells[0].casefold() in opening and sorted(cell.casefold() for cell in cells) == spellings:
            # Another export was joined on, and may have its columns in another order.
            spelt = {name.casefold(): name for name in names}
            names = [cell if cell in names else spelt[cell.casefold()] for cell in cells]
            note("repeated_header", line)
        elif repeated:
            yield line, RowError(f"The header (line {header.line}) has two columns named {repeated[0]!r}. Rename one.")
        elif fault := misfit(cells, names):
            yield line, fault
        else:
            columns = enumerate(zip_longest(names[: len(cells)], cells), 1)
            yield line, {name or f"column {number}": cell for number, (name, cell) in columns if name or cell}


def _quotes_cells(text: IO[str], width: int) -> bool:
    """Whether a TSV file puts quotes around cells, as spreadsheets do. In many, a quote is only a character.

    One program wrote the whole file, so a quote that no quoting would leave decides for every row.
    """
    start = text.tell()
    has_quotes = any('"' in block for block in iter(lambda: text.read(1 << 20), ""))
    text.seek(start)
    if not has_quotes:
        return True
    stray = quoted = ambiguous = None  # the first line that shows each
    for line, cells, numbered in _records(text, "\t"):
        written = [str(each) for _, each in numbered]
        if stray and line > stray + _LINES_AFTER_STRAY_QUOTE:
            break
        if '"' not in written[0]:
            continue
        if isinstance(cells, RowError):
            stray = stray or line
        elif len(written) > 1:
            if all(each.count("\t") == width - 1 for each in written):
                ambiguous = ambiguous or line
            else:
                quoted = quoted or line
        elif any('"' in cell for cell in cells):
            if '""' not in written[0]:
                stray = stray or line
            elif any('"' + cell.replace('"', '""') + '"' in written[0] for cell in cells if '"' in cell):
                quoted = quoted or line
    text.seek(start)
    choice = "If quotes surround cells, set KEY.quoting=true. If they are part of the text, set KEY.quoting=false."
    if stray and quoted:
        raise UnreadableFile(f"A quote here is part of the text, but line {quoted} has a quoted cell. {choice}", stray)
    if ambiguous and not (stray or quoted):
        raise UnreadableFile(f"A quote opens here and closes on a later line: one row, or several? {choice}", ambiguous)
    return not stray


def _ragged(cells: list[str], header: Header, held: str, quoting: bool) -> RowError:
    also = "" if quoting else ", and set KEY.quoting=true"
    return RowError(
        f"The row has {counted(len(cells), 'cell')}, but the header (line {header.line}) has {len(header.names)}. "
        f"Put quotes around a cell that holds {held}{also}. "
        f"If {header.delimiter!r} is not the separator, set KEY.delimiter."
    )


def _follows_index(cells: list[str], width: int) -> bool:
    """pandas and R leave the first column, of row numbers, without a name."""
    return len(cells) == width and all(cells[1:])


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _records(text: IO[str], delimiter: str, quoting: bool = True) -> Iterator[Record]:
    """Each record that is not blank. After a broken one, reading goes on from its second line."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHARACTERS))
    quotes: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    source = lines(text)
    again: list[tuple[int, str | RowError]] = []  # lines that a broken record swallowed, last first
    taken: list[tuple[int, str | RowError]] = []
    characters = 0  # of the lines taken
    reread_lines = reread_characters = 0

    def take() -> str | None:
        nonlocal characters
        numbered = again.pop() if again else next(source, None)
        if numbered is None:
            return None
        taken.append(numbered)
        line = numbered[1]
        if isinstance(line, RowError):
            raise line
        characters += len(line)
        if characters > limits.MAX_CHARACTERS:
            raise limits.too_long()
        if len(taken) > limits.MAX_TABLE_ROW_LINES:
            raise RowError(
                f"The row has more than {limits.MAX_TABLE_ROW_LINES:,} lines, the most that is read. "
                "Does a cell open with a quote and not end with one?"
            )
        return line

    while True:
        reader = csv.reader(iter(take, None), delimiter=delimiter, quoting=quotes, strict=True, skipinitialspace=True)
        try:
            for cells in reader:
                if any(cells := trimmed(cells)):
                    yield Record(taken[0][0], cells, taken)
                taken, characters = [], 0
            return
        except (csv.Error, RowError) as error:
            fault = error if isinstance(error, RowError) else RowError(_UNCLOSED)
            number, first = taken[0]
            again += reversed(taken[1:])
            if len(taken) > 1:
                reread_lines, reread_characters = reread_lines + len(taken), reread_characters + characters
            taken, characters = [], 0
            # If every line opened a quote that never closes, the time would grow with the square.
            if reread_lines > number + 4 * limits.MAX_TABLE_ROW_LINES or reread_characters > 8 * limits.MAX_CHARACTERS:
                raise UnreadableFile(f"{fault} Too many rows are like this one to find the others.", number) from None
            yield Record(number, fault, [(number, first if isinstance(first, str) else "")])


def trimmed(cells: list[str]) -> list[str]:
    """Padding is invisible in a spreadsheet; the indentation of a cell with several lines is not."""
    return [cell if "\n" in cell.strip() else cell.strip() for cell in cells]
