"""Finding tool calls in an answer, in each of the notations that chat templates write them in."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from tuner.evaluation.answer_parser import NOT_JSON, Untyped, _json_at, _json_values, parse_json

Call = tuple[str, Any]  # a tool's name and its arguments
Notation = Callable[[str, Collection[str]], list[Call]]  # the calls in a text, given the names of the tools

_TAGGED_CALLS = (  # Qwen3.5's, GLM's and DeepSeek V4's
    (r"<function=([^>\s]+)>(.*?)</function>", r"<parameter=([^>\s]+)>(.*?)</parameter>"),
    (r"<tool_call>\s*([\w.-]+)(.*?)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    (r'invoke name="([^"]+)">(.*?)</[^<>]*invoke>', r'parameter name="([^"]+)"[^<>]*>(.*?)</[^<>]*parameter>'),
)
_GEMMA_TEXT_OR_KEY = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s{}\[\],:<"][^{}\[\],:<]*):', re.DOTALL)
_PYTHON_CALLS = re.compile(
    r"(?:<function_calls>|<\|tool_call_start\|>)(.*?)(?:</function_calls>|<\|tool_call_end)", re.S
)
_NOT_A_LITERAL = (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError)
_BEFORE_ARGUMENTS = 80  # characters of markers between a tool's name and its JSON


def tool_calls(text: str, names: Collection[str]) -> list[Call]:
    """The calls in a model's own notation. `names` are the tools that the row knows."""
    return next(filter(None, (notation(text, names) for notation in NOTATIONS)), [])


def parse_literal(text: str) -> Any:
    """JSON, or the same values as Python prints them, which some templates do. Otherwise `NOT_JSON`."""
    if (value := parse_json(text)) is not NOT_JSON:
        return value
    try:
        return _literal(_parsed(text, "eval").body)
    except _NOT_A_LITERAL:
        return NOT_JSON


def _tagged_calls(call: str, argument: str, text: str, _: Collection[str]) -> list[Call]:
    def arguments(body: str) -> dict[str, str]:
        return {key.strip(): Untyped(value.strip("\n")) for key, value in re.findall(argument, body, re.DOTALL)}

    return [(name, arguments(body)) for name, body in re.findall(call, text, re.DOTALL)]


def _gemma_calls(text: str, _: Collection[str]) -> list[Call]:
    """Gemma 4 writes JSON with bare keys, and with a token for its quotes."""

    def quoted(found: re.Match[str]) -> str:
        return json.dumps(found[1]) if found[2] is None else f"{json.dumps(found[2])}:"

    calls = re.findall(r"<\|tool_call>call:([\w.-]+)(\{.*?\})<tool_call\|>", text, re.DOTALL)
    return [(name, parse_json(_GEMMA_TEXT_OR_KEY.sub(quoted, body))) for name, body in calls]


def _python_calls(text: str, _: Collection[str]) -> list[Call]:
    """OLMo and LFM write `name(key=value)`. It is parsed, and never run: a value must be a literal."""
    found = _PYTHON_CALLS.search(text)
    try:
        statements = _parsed(found[1] if found else "", "exec").body
        nodes = [node for each in statements for node in getattr(each.value, "elts", [each.value])]
        if any(node.args or not all(each.arg for each in node.keywords) for node in nodes):
            return []
        return [(node.func.id, {each.arg: _literal(each.value) for each in node.keywords}) for node in nodes]
    except _NOT_A_LITERAL:
        return []


def _parsed(text: str, mode: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about escapes in the model's strings
        return _JsonConstants().visit(ast.parse(text.strip(), mode=mode))


def _literal(node: ast.expr) -> Any:
    """Only what JSON can hold too."""
    return json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _json_calls(text: str, _: Collection[str]) -> list[Call]:
    """Qwen, Hermes and Llama write an object with the name and the arguments."""
    values = [item for value in _json_values(text) for item in (value if isinstance(value, list) else [value])]
    return [each for each in map(_json_call, values) if each]


def _json_call(value: Any) -> Call | None:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict):
        return None
    name = function.get("name", function.get("tool_name"))
    key = next((key for key in ("arguments", "parameters", "args") if key in function), None)
    if not isinstance(name, str) or key is None:
        return None
    return name, parse_json(function[key]) if isinstance(function[key], str) else function[key]


def _named_json_calls(text: str, names: Collection[str]) -> list[Call]:
    """Mistral, DeepSeek and gpt-oss write the name, some markers, and then the arguments alone."""
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    named = re.compile(rf"(?<!\w)({known})(?!\w)[^{{]{{0,{_BEFORE_ARGUMENTS}}}(?=\{{)")
    calls, end = [], 0
    while match := named.search(text, end):  # a name among the arguments is no call
        arguments, end = _json_at(text, match.end())
        calls.append((match[1], arguments))
    return calls


NOTATIONS: tuple[Notation, ...] = (
    *(partial(_tagged_calls, call, argument) for call, argument in _TAGGED_CALLS),
    _gemma_calls,
    _python_calls,
    _json_calls,
    _named_json_calls,
)
