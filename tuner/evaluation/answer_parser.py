"""Finding JSON in an answer, and comparing it."""

import json
import re
from collections.abc import Iterator
from typing import Any

NOT_JSON = object()

_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)


def parse_json(text: str) -> Any:
    """`NOT_JSON` unless the whole text is JSON."""
    try:
        return json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, which JSON lacks
    except (ValueError, RecursionError):
        return NOT_JSON


def json_within(text: str) -> Any:
    """The whole text, a fenced block, or the first object or list among other words."""
    for candidate in (text, *_FENCE.findall(text)):
        if (value := parse_json(candidate)) is not NOT_JSON:
            return value
    return next(_json_values(text), NOT_JSON)


def same_json(first: Any, second: Any) -> bool:
    """As Python compares them, except that true is not 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(value, second[key]) for key, value in first.items())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and first == second


def fields_of(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An object's values by dotted name, such as `address.city`."""
    for key, inner in value.items() if isinstance(value, dict) else ():
        if isinstance(inner, dict) and inner:
            yield from fields_of(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", inner


class Untyped(str):
    """An argument in a notation that writes the text 5 and the number 5 alike."""


def same_arguments(given: Any, expected: dict[str, Any]) -> bool:
    def same(value: Any, wanted: Any) -> bool:
        if isinstance(value, Untyped) and not isinstance(wanted, str):
            return value == str(wanted) or same_json(parse_json(value), wanted)
        return same_json(value, wanted)

    return (
        isinstance(given, dict) and given.keys() == expected.keys() and all(same(given[k], expected[k]) for k in given)
    )


def _json_values(text: str) -> Iterator[Any]:
    end = 0
    for opening in re.finditer(r"[\[{]", text):
        if opening.start() >= end:
            value, end = _json_at(text, opening.start())
            if value is not NOT_JSON:
                yield value


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder(parse_constant=int).raw_decode(text, start)
    except (ValueError, RecursionError):
        return NOT_JSON, start
