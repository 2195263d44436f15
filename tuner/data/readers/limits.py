"""The largest row that is read. Past these a row is refused at once, before it can exhaust memory or the stack."""

from typing import Any

from tuner.data.notes import RowError

MAX_CHARACTERS = 16_000_000  # about four million tokens
MAX_DEPTH = 100
MAX_MESSAGES = 2000  # each answer is rendered with all before it, so the time grows with the square


def too_long() -> RowError:
    return RowError(
        f"The row has more than {MAX_CHARACTERS:,} characters, the most that is read. Split it. "
        "A JSON file that is one object counts as one row: save its rows as JSONL."
    )


def too_deep() -> RowError:
    return RowError(f"The row is nested more than {MAX_DEPTH} levels deep, the most that is read. Flatten it.")


def check_size(value: Any) -> None:
    """Refuse a parsed row that is past either limit."""
    level, characters = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list | tuple):
                inner += item
        if characters + len(inner) > MAX_CHARACTERS:
            raise too_long()
        if not inner:
            return
        level = inner
    raise too_deep()
