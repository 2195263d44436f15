"""A cell or a field as text, or as the list that it holds."""

import ast
import json
import math
from contextlib import suppress
from typing import Any

from tuner.data.notes import RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.arrow_rows import ClassLabel
from tuner.data.readers.json_rows import parse_json

MEDIA_KEYS = {"image", "images", "video", "videos", "audio", "audios"}  # of a row, or of a message


def as_text(value: Any) -> str:
    """A cell or a field as it is trained: numbers as written, classes by name, and objects as JSON."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, bytes):
        raise RowError("A value is raw bytes, not text. Decode it with KEY.transform.")
    if isinstance(value, ClassLabel):
        return value.name
    if isinstance(value, list):
        value = [each.name if isinstance(each, ClassLabel) else each for each in value]
    if isinstance(value, bool | dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_list(value: Any, what: str) -> list[Any]:
    """A list, also where a table holds it as text."""
    if isinstance(value, str):
        value = parse_cell(value, what) if value.strip() else None
    if is_missing(value):
        return []
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list | tuple):
        raise RowError(f"{what} is {excerpt(value)}, not a list.")
    return list(value)


def parse_cell(text: str, what: str) -> Any:
    """JSON, or else lists and objects as Python prints them, which is how pandas' `to_csv` writes them."""
    try:
        return parse_json(text, what)
    except RowError as error:
        if len(text) > limits.MAX_PYTHON_CELL_CHARACTERS:
            raise RowError(
                f"{error} A cell that is not JSON may have {limits.MAX_PYTHON_CELL_CHARACTERS:,} characters at most."
            ) from None
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            limits.check_size(value := ast.literal_eval(text.strip()))
            return value
        raise
