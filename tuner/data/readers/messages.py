"""The many spellings of a conversation, into the one that chat templates expect."""

import ast
import json
import math
from contextlib import suppress
from typing import Any

from tuner.data.notes import RowError, excerpt
from tuner.data.readers.json_rows import parse_json
from tuner.data.readers.limits import MAX_MESSAGES, check_size
from tuner.data.readers.roles import CONTENT_KEYS, ROLE_KEYS, ROLES

# role and content (always text); an assistant's may have reasoning_content, tool_calls and weight 0
Message = dict[str, Any]

_USUAL_ROLES = ("user", "assistant", "system")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TRAINED_WHEN = {"train": True, "training": True, "loss": True, "masked": False}  # other trainers' `weight`
_TEXT_PARTS = {"text", "input_text", "output_text"}
_REASONING_PARTS = {"reasoning", "thinking"}
_CALL_PARTS = {"tool_call", "tool_use"}
_MEDIA_PARTS = {"image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file"}
_PARTS = _TEXT_PARTS | _REASONING_PARTS | _CALL_PARTS | _MEDIA_PARTS | {"tool_result"}


def as_text(value: Any) -> str:
    """A cell or a field as it is trained: numbers as written, and objects as JSON."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, bytes):
        raise RowError("A value is raw bytes, not text. Decode it with KEY.transform.")
    if isinstance(value, bool | dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_list(value: Any, what: str) -> list[Any]:
    """A list, also where a table holds it as text."""
    if isinstance(value, str):
        value = _parse_cell(value, what) if value.strip() else None
    if is_missing(value):
        return []
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list | tuple):
        raise RowError(f"{what} is {excerpt(value)}, not a list.")
    return list(value)


def _parse_cell(text: str, what: str) -> Any:
    try:
        return parse_json(text, what)
    except RowError:
        # pandas' to_csv writes lists and objects as Python does.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            check_size(value := ast.literal_eval(text.strip()))
            return value
        raise


def read_messages(turns: list[Any]) -> list[Message]:
    if len(turns) > MAX_MESSAGES:
        raise RowError(f"The row has more than {MAX_MESSAGES:,} messages, the most that is read. Split it.")
    messages: list[Message] = []
    called = None  # the tool that a ShareGPT observation answers
    for number, turn in enumerate(turns, 1):
        try:
            message = _read_message(turn)
        except RowError as error:
            raise RowError(f"Message {number}: {error}") from None
        if message["role"] == "tool" and called:
            message.setdefault("name", called)
        called = None
        if message["role"] == "call":
            message["role"] = "assistant"
            called = message["tool_calls"][0]["function"]["name"] if len(message["tool_calls"]) == 1 else None
            if messages and messages[-1]["role"] == "assistant":  # words and then a call are one turn
                if ("weight" in message) != ("weight" in messages[-1]):
                    raise RowError(f"Messages {number - 1} and {number} are one turn, so they need the same weight.")
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
                continue
        messages.append(message)
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in as_list(value, "The list of tools"):
        tool = parse_json(tool, "A tool") if isinstance(tool, str) else tool
        if not isinstance(tool, dict):
            raise RowError(f"A tool is {excerpt(tool)}, not an object with a name and parameters.")
        tools.append({"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool)
    return tools


def _read_message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise RowError(f'it is {excerpt(turn)}, not an object such as {{"role": "user", "content": "Hi"}}.')
    if len(turn) == 2 and turn.get("role") in _USUAL_ROLES and type(turn.get("content")) is str:
        return {"role": turn["role"], "content": turn["content"]}  # most messages, and all that follows keeps them
    fields = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    spelt = _take(fields, ROLE_KEYS)
    role = ROLES.get(str(spelt).strip().lower())
    if role is None:
        problem = "it has no role" if spelt is None else f"the role {excerpt(spelt)} is not known"
        raise RowError(f"{problem}. Use system, user, assistant or tool, or rename roles with KEY.transform.")
    content = _take(fields, CONTENT_KEYS)
    reasoning = as_text(_take(fields, _REASONING_KEYS))
    calls = as_list(_take(fields, ("tool_calls", "function_call")), "tool_calls")
    weight = _weight(fields)
    if content is None and not (calls or reasoning):
        raise RowError(f"its content is missing or null: {excerpt(turn)}.")
    if role == "call":
        content, calls = "", calls + as_list(content, "the tool call")
        if not calls:
            raise RowError("the tool call is empty.")
    elif isinstance(content, list) and any(map(_is_part, content)):
        content, thought, more_calls = _read_parts(content)
        reasoning, calls = reasoning or thought, calls + more_calls
    if (calls or reasoning) and role not in ("assistant", "call"):
        raise RowError(f"it has tool calls or reasoning, but its role is {role}. Only the assistant has those.")

    # Other fields, such as a tool's name, are the template's to use.
    message: Message = {**fields, "role": role, "content": as_text(content)}
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    if weight == 0:
        message["weight"] = 0
    return message


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _weight(fields: dict[str, Any]) -> int:
    weight = fields.pop("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise RowError(f"its weight is {excerpt(weight)}. A turn's weight is 1 (trained) or 0 (context only).")
    for key, trained_when in _TRAINED_WHEN.items():
        if (flag := fields.get(key, trained_when)) in (True, False) and flag != trained_when:
            return 0
    return int(weight)


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and (str(item.get("type")) in _PARTS or list(item) == ["text"])


def _read_parts(parts: list[Any]) -> tuple[str, str, list[Any]]:
    text = reasoning = ""
    calls: list[Any] = []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        value = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        if kind in _CALL_PARTS:
            calls += [part] if value is None else as_list(value, "the tool call")
        elif kind not in _TEXT_PARTS | _REASONING_PARTS:
            raise RowError(f"it has a part of type {excerpt(kind)}. Only text, reasoning and tool calls are trained.")
        elif value is None:
            raise RowError(f"the part {excerpt(part)} has no text.")
        elif kind in _TEXT_PARTS:
            text += as_text(value)
        else:
            reasoning += as_text(value)
    return text, reasoning, calls


def _read_call(call: Any) -> dict[str, Any]:
    call = parse_json(call, "a tool call") if isinstance(call, str) else call
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"the tool call {excerpt(call)} has no name.")
    arguments: Any = next(
        (function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key)), {}
    )
    if isinstance(arguments, str):  # as OpenAI's API sends them; a template would quote the text a second time
        arguments = parse_json(arguments, f"the text of {function['name']}'s arguments")
    if not isinstance(arguments, dict):
        raise RowError(f"the arguments of {function['name']} are {excerpt(arguments)}, not an object.")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
