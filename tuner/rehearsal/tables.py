"""Tables on standard output."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int] = ()) -> None:
    """The columns at `numbers` align right. No cell is cut or wrapped, so that it can be searched for and pasted."""
    columns = [Column(text, justify="right" if index in numbers else "left") for index, text in enumerate(headings)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=400).print(table, "")
