"""Showing text that came from a user's files, and tables, so that nothing in them can act on a terminal."""

import json
import re
from collections.abc import Iterable, Sequence

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With Python's escapes for control characters. Line breaks and tabs stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Stricter, for a file: whatever is invisible or could end a line gets JSON's escape, so JSON stays JSON."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1].replace("\x7f", r"\u007f") for each in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int] = ()) -> None:
    """The columns at `numbers` align right. No cell is cut or wrapped, so that it can be searched for and pasted."""
    from rich import box  # slow to import
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(printable(heading), justify="right" if index in numbers else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=400).print(table)
