"""JSON files, whatever their suffix: a row a line, one array of rows, or objects one after another."""

import json
import re
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import IO, Any

from tuner.data.notes import RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.file_errors import UnreadableFile
from tuner.data.readers.roles import is_message
from tuner.data.readers.text import Rows, lines

_CHUNK = 1 << 20
_WRAPPERS = ("data", "rows", "examples", "records", "items")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class WrittenNumber(float):
    """A number that remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _parse_float(text: str) -> float:
    """Most numbers print as they were written, and a plain float is far cheaper."""
    number = float(text)
    return number if str(number) == text else WrittenNumber(text)


# Not strict: a tab typed inside a string can mean only one thing.
_DECODER = json.JSONDecoder(parse_float=_parse_float, strict=False)


def parse_json(text: str, what: str = "The line") -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(f"{what} is not valid JSON: {_fault(error)}") from None
    except RecursionError:
        raise limits.too_deep() from None
    except ValueError as error:
        raise RowError(f"{what} cannot be read: {error}.") from None
    if text.count("[") + text.count("{") > limits.MAX_DEPTH:
        limits.check_size(value)
    return value


def read_json(text: IO[str], head: str, recognises: Callable[[Iterable[str]], bool]) -> tuple[str, Rows]:
    """The rows, after what their numbers count: "line", or "row" where lines do not tell them apart.

    `head` is the start of the text, which shows how the rows are laid out.
    """
    first, second, *_ = [*filter(str.strip, head.split("\n")), "", ""]
    first = first.strip()
    if first.startswith("["):
        by_line = first.endswith("]") and second.startswith("[")
    else:
        by_line = not first.startswith("{") or first.endswith("}") or second.startswith("{") or not second
    rows = _read_lines(text) if by_line else _read_values(text, first.startswith("["))
    opening = list(islice(rows, 2))
    if len(opening) == 2 and opening[0][0] == opening[1][0]:
        return "row", enumerate((row for _, row in chain(opening, rows)), 1)
    if len(opening) == 1 and not first.startswith("[") and (inside := _rows_inside(opening[0][1], recognises)):
        return "row", enumerate(inside, 1)
    return "line", chain(opening, rows)


def _rows_inside(whole: Any, recognises: Callable[[Iterable[str]], bool]) -> list[Any]:
    """The rows of a file that is one object: under a name such as `data`, or column by column. Else none."""

    def are_rows(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and not is_message(value[0])

    if not isinstance(whole, dict):
        return []
    if isinstance(tokens := whole.get("input_ids"), list) and not any(isinstance(each, list) for each in tokens):
        return []  # one row, which is already tokenised
    if not recognises(whole):
        for name in _WRAPPERS:
            if are_rows(whole.get(name)) and isinstance(whole[name][0], dict | list) and "columns" not in whole:
                return whole[name]
    columns = list(whole.values())
    # pandas' to_json, by default, keys each column's cells by the row's index.
    if all(isinstance(each, dict) and list(each) == list(columns[0]) and "".join(each).isdecimal() for each in columns):
        columns = [list(each.values()) for each in columns]
    elif not all(are_rows(each) and len(each) == len(columns[0]) and not isinstance(each[0], dict) for each in columns):
        return []
    return [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _read_lines(text: IO[str]) -> Rows:
    for number, line in lines(text):
        if isinstance(line, RowError):
            yield number, line
        elif line := line.strip():
            try:
                yield number, parse_json(line.removesuffix(","))
            except RowError as error:
                yield number, error


def _read_values(text: IO[str], in_array: bool) -> Rows:
    """Rows are decoded one at a time, so that each has a line number and the file is never held whole."""
    buffer, at, line = "", 0, 1
    opened = False

    def read_more() -> bool:
        nonlocal buffer, at
        held = len(buffer) - at  # of a row that is decoded from its start again, so the buffer must grow quickly
        more = text.read(max(_CHUNK, min(3 * held, limits.MAX_CHARACTERS - held + _CHUNK)))
        if more:
            buffer, at = buffer[at:] + more, 0
        return bool(more)

    while True:
        start = _BETWEEN_ROWS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if at == len(buffer):
            if read_more():
                continue
            if opened:
                raise UnreadableFile("The file ends before the ] that closes its rows. Is it complete?", line)
            return
        if in_array and buffer[at] == ("]" if opened else "["):
            opened, at = not opened, at + 1
            continue
        try:
            row, end = _DECODER.raw_decode(buffer, at)
            if end - at > limits.MAX_CHARACTERS:
                raise limits.too_long()
            if end - at > limits.MAX_DEPTH:
                limits.check_size(row)
        except json.JSONDecodeError as error:
            unfinished = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if unfinished and len(buffer) - at > limits.MAX_CHARACTERS:
                raise UnreadableFile(str(limits.too_long()), line) from None
            if unfinished and read_more():
                continue
            line += buffer.count("\n", at, error.pos)
            raise UnreadableFile(f"Not valid JSON: {_fault(error)}", line) from None
        except RecursionError:
            raise UnreadableFile(str(limits.too_deep()), line) from None
        except (RowError, ValueError) as error:
            raise UnreadableFile(str(error), line) from None
        yield line, row
        line, at = line + buffer.count("\n", at, end), end


def _fault(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 30]
    where = f"before {excerpt(rest)}" if rest.strip() else "at the end"
    return f"{error.msg.removesuffix(' at')} (column {error.colno}, {where})."
