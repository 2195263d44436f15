"""Rows of Vertex and of OpenAI's Responses API, renamed to the columns that other rows have.

Their columns' names (`contents`, `input`, `output`) mean other things elsewhere, so their values tell them apart.
"""

from typing import Any

from tuner.config.schema.data import RowsConfig
from tuner.data.notes import RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.content_blocks import result_text
from tuner.data.readers.roles import is_message
from tuner.data.readers.values import as_list, as_text

_ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")


def from_api_row(row: dict[str, Any], keys: RowsConfig) -> dict[str, Any]:
    """Any other row comes back as it is, and so does one whose columns the config maps."""
    if keys.column_map:
        return row
    contents = row.get("contents")
    if isinstance(contents, list) and contents and isinstance(contents[0], dict) and "parts" in contents[0]:
        return {"messages" if name == "contents" else name: value for name, value in row.items()}
    asked, answered = row.get("input"), row.get("output")
    if not (isinstance(asked, list) or isinstance(answered, list)) or not _is_responses_row(row):
        return row
    renamed = {"input": "prompt" if "output" in row else "messages", "output": "completion", "instructions": "system"}
    # There, `reasoning` and `text` are settings of the request.
    settings = [name for name in ("reasoning", "text") if isinstance(row.get(name), dict)]
    return {
        renamed.get(name, name): _as_chat(value) if name in ("input", "output") and isinstance(value, list) else value
        for name, value in row.items()
        if name not in settings
    }


def _is_responses_row(row: dict[str, Any]) -> bool:
    asked = row.get("input")
    items = [item for name in ("input", "output") if isinstance(row.get(name), list) for item in row[name]]
    if "input" in row and any(isinstance(item, dict) and _is_item(item) for item in items):
        return True
    if not (isinstance(asked, list) and asked and is_message(asked[0]) and "instructions" in row):
        return False
    return "output" in row or is_message(asked[-1])


def _is_item(item: dict[str, Any]) -> bool:
    return item.get("type") in _ITEM_TYPES and bool(item.keys() & {"role", "call_id", "summary"})


def _as_chat(items: list[Any]) -> list[Any]:
    """Reasoning, words and calls are items of their own there, and one message of the assistant's here."""
    if len(items) > limits.MAX_MESSAGES:
        raise limits.too_many_messages()
    messages: list[Any] = []
    is_open = False  # whether the last message is the assistant's, and may go on

    def assistant_turn() -> dict[str, Any]:
        if not is_open:
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kind = item.get("type", "message") if isinstance(item, dict) else None
        if kind == "reasoning":
            blocks = as_list(item.get("content") or item.get("summary"), "The reasoning")
            texts = [as_text(block.get("text") if isinstance(block, dict) else block) for block in blocks]
            turn = assistant_turn()
            turn["reasoning_content"] = "\n\n".join(filter(None, [turn.get("reasoning_content"), *texts]))
        elif kind == "function_call":
            turn = assistant_turn()
            turn["tool_calls"] = [*as_list(turn.get("tool_calls"), "tool_calls"), item]
        elif kind == "function_call_output":
            content = result_text(item.get("output"))
            messages.append({"role": "tool", "content": content, "tool_call_id": item.get("call_id")})
        elif kind != "message":
            raise RowError(f"The item {excerpt(item)} is not known. Only messages, reasoning and functions are read.")
        else:
            message = {key: value for key, value in item.items() if key not in ("type", "id", "status")}
            if is_open and message.get("role") == "assistant" and not messages[-1].get("content"):
                messages[-1] |= message
            else:
                messages.append(message)
        is_open = messages[-1].get("role") == "assistant"
    return messages
