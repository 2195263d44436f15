"""The largest row and the densest file that are read. Past these, a refusal comes before memory or time runs out."""

from typing import Any

from tuner.data.notes import RowError
from tuner.data.readers.file_errors import UnreadableFile

MAX_CHARACTERS = 16_000_000  # about four million tokens
MAX_DEPTH = 100
MAX_MESSAGES = 2000  # each answer is rendered with all before it, so the time grows with the square
MAX_COLUMNS = 10_000
MAX_TABLE_ROW_LINES = 200_000
MAX_PYTHON_CELL_CHARACTERS = 500_000  # Python's parser needs up to a kilobyte for each
MAX_COMPRESSION = 500  # text packs 3 to 10 times, and rows that repeat a long system prompt about 150 times
COMPRESSION_WINDOW = 64 << 20  # the unpacked bytes over which that ratio is taken


def too_long() -> RowError:
    return RowError(
        f"The row has more than {MAX_CHARACTERS:,} characters, the most that is read. Split it. "
        "A JSON file that is one object counts as one row: save its rows as JSONL."
    )


def too_deep() -> RowError:
    return RowError(f"The row is nested more than {MAX_DEPTH} levels deep, the most that is read. Flatten it.")


def too_many_messages() -> RowError:
    return RowError(f"The row has more than {MAX_MESSAGES:,} messages, the most that is read. Split it.")


def too_wide() -> RowError:
    return RowError(f"The row has more than {MAX_COLUMNS:,} columns, the most that is read. Keep those to train on.")


def check_compression(packed: int, unpacked: int, advice: str) -> None:
    if unpacked >= COMPRESSION_WINDOW and unpacked > MAX_COMPRESSION * packed:
        raise UnreadableFile(
            f"It unpacks to more than {MAX_COMPRESSION} times its size, the most that is read. {advice}"
        )


def check_size(value: Any) -> None:
    """Refuse a parsed row that is too long or too deep."""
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
