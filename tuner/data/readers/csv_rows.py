"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, NamedTuple

from tuner.data.notes import RowError, counted
from tuner.data.readers import limits
from tuner.data.readers.text import Rows, lines

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 40


class Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]
    certain: bool  # it names columns that we know, and most rows after it have as many cells


def find_header(head: str, delimiters: str | None, recognises: Callable[[Iterable[str]], bool]) -> Header | None:
    """The first row that names columns we know; failing that, the first that is as wide as most rows."""
    candidates = []
    for delimiter in delimiters or _DELIMITERS:
        rows = [
            (line, cells)
            for line, cells in islice(_records(io.StringIO(head), delimiter), _SAMPLE_ROWS)
            if isinstance(cells, list)
        ]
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
    text: IO[str], header: Header, recognises: Callable[[Iterable[str]], bool], note: Callable[[str, int], None]
) -> Rows:
    names = header.names
    repeated = [name for name in names if name and names.count(name) > 1]
    for line, cells in _records(text, header.delimiter):
        if line <= header.line:
            if line < header.line:
                note("title", line)
        elif isinstance(cells, RowError):
            yield line, cells
        elif cells == names:
            note("repeated_header", line)
        elif repeated:
            yield line, RowError(f"The header (line {header.line}) has two columns named {repeated[0]!r}. Rename one.")
        elif any(cells[len(names) :]):
            yield line, _ragged(cells, header, repr(header.delimiter))
        elif len(cells) < len(names) and not recognises(names[: len(cells)]) and recognises(names):
            yield line, _ragged(cells, header, "a line break")
        else:
            columns = enumerate(zip(names, cells, strict=False), 1)
            yield line, {name or f"column {number}": cell for number, (name, cell) in columns if name or cell}


def _ragged(cells: list[str], header: Header, held: str) -> RowError:
    return RowError(
        f"The row has {counted(len(cells), 'cell')}, but the header (line {header.line}) has {len(header.names)}. "
        f"Put quotes around a cell that holds {held}. If {header.delimiter!r} is not the separator, set KEY.delimiter."
    )


def _follows_index(cells: list[str], width: int) -> bool:
    """pandas and R leave the first column, of row numbers, without a name."""
    return len(cells) == width and all(cells[1:])


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _records(text: IO[str], delimiter: str) -> Iterator[tuple[int, list[str] | RowError]]:
    """Each record that is not blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHARACTERS))
    source = lines(text)
    again: list[tuple[int, str | RowError]] = []  # lines that a broken record swallowed, last first
    taken: list[tuple[int, str | RowError]] = []

    def take() -> str | None:
        numbered = again.pop() if again else next(source, None)
        if numbered is None:
            return None
        taken.append(numbered)
        if isinstance(numbered[1], RowError):
            raise numbered[1]
        return numbered[1]

    while True:
        try:
            for cells in csv.reader(iter(take, None), delimiter=delimiter, strict=True, skipinitialspace=True):
                if any(cells := _trimmed(cells)):
                    yield taken[0][0], cells
                taken.clear()
            return
        except (csv.Error, RowError) as error:
            number, line = taken[0]
            again += reversed(taken[1:])
            taken.clear()
            if isinstance(line, RowError) or "field limit" in str(error):
                yield number, limits.too_long()
            elif delimiter == "\t":  # many TSV files have no quoting, and then a quote is only a character
                yield number, _trimmed(line.rstrip("\n").split("\t"))
            else:
                cause = 'A cell opens with a quote and does not end with one. Inside a quoted cell, write " as "".'
                yield number, RowError(cause)


def _trimmed(cells: list[str]) -> list[str]:
    """Padding is invisible in a spreadsheet; the indentation of a cell with several lines is not."""
    return [cell if "\n" in cell.strip() else cell.strip() for cell in cells]
