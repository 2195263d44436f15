"""Finding JSON or tool calls in an answer."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

Call = tuple[str, Any]  # a tool's name and its arguments
NOT_JSON = object()

_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)
_TAGGED_CALLS = (  # Qwen3-Coder's and GLM's
    (r"<function=([^>\s]+)>(.*?)</function>", r"<parameter=([^>\s]+)>(.*?)</parameter>"),
    (r"<tool_call>\s*([\w.-]+)(.*?)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)
_BEFORE_ARGUMENTS = 80  # characters of markers between a tool's name and its JSON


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


def tool_calls(text: str, names: Collection[str]) -> list[Call]:
    """The calls in a model's own notation. `names` are the tools that the row knows."""
    for call, argument in _TAGGED_CALLS:
        if found := re.findall(call, text, re.DOTALL):
            return [(name, _tagged_arguments(re.findall(argument, body, re.DOTALL))) for name, body in found]
    values = [item for value in _json_values(text) for item in (value if isinstance(value, list) else [value])]
    if calls := [each for each in map(_json_call, values) if each]:
        return calls
    # Mistral, DeepSeek and gpt-oss write the name, some markers, and then the arguments alone.
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    named = re.finditer(rf"(?<!\w)({known})(?!\w)[^{{]{{0,{_BEFORE_ARGUMENTS}}}(?=\{{)", text)
    return [(match[1], _json_at(text, match.end())[0]) for match in named]


def _tagged_arguments(pairs: list[tuple[str, str]]) -> dict[str, str]:
    return {key.strip(): Untyped(value.strip("\n")) for key, value in pairs}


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


def _json_call(value: Any) -> Call | None:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict):
        return None
    name = function.get("name", function.get("tool_name"))
    key = next((key for key in ("arguments", "parameters") if key in function), None)
    if not isinstance(name, str) or key is None:
        return None
    return name, parse_json(function[key]) if isinstance(function[key], str) else function[key]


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
