"""The many spellings of a conversation, into the one that chat templates expect."""

from typing import Any

from tuner.data.notes import RowError, excerpt
from tuner.data.readers.content_blocks import has_blocks, only_text, read_blocks
from tuner.data.readers.image_parts import take_images
from tuner.data.readers.json_rows import parse_json
from tuner.data.readers.limits import MAX_MESSAGES, too_many_messages
from tuner.data.readers.roles import CONTENT_KEYS, ROLE_KEYS, ROLES
from tuner.data.readers.values import MEDIA_KEYS, as_list, as_text

# role and content (always text); an assistant's may have reasoning_content, tool_calls and weight 0, and
# another's may have images, each of which has a mark in the text
Message = dict[str, Any]

_USUAL_ROLES = ("user", "assistant", "system")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TRAINED_WHEN = {"train": True, "training": True, "loss": True, "masked": False}  # other trainers' `weight`
_CALL_ID_KEYS = ("call_id", "toolUseId", "id")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_TOOL_LISTS = ("tools", "functionDeclarations", "function_declarations")  # Bedrock's and Vertex's


def read_messages(turns: list[Any]) -> list[Message]:
    if len(turns) > MAX_MESSAGES:
        raise too_many_messages()
    messages: list[Message] = []
    called = None  # the tool that a ShareGPT observation answers
    has_results = False
    for number, turn in enumerate(turns, 1):
        try:
            read = _read_turn(turn)
        except RowError as error:
            raise RowError(f"Message {number}: {error}") from None
        for message in read:
            if message["role"] == "tool":
                has_results = True
                if called:
                    message.setdefault("name", called)
            called = None
            if message["role"] != "call":
                messages.append(message)
                continue
            if messages and messages[-1]["role"] == "assistant":  # words and then a call are one turn
                if ("weight" in message) != ("weight" in messages[-1]):
                    raise RowError(f"Messages {number - 1} and {number} are one turn, so they need the same weight.")
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            else:
                messages.append(message | {"role": "assistant"})
            if len(calls := messages[-1]["tool_calls"]) == 1:
                called = calls[0]["function"]["name"]
    if len(messages) > MAX_MESSAGES:
        raise too_many_messages()
    if has_results:
        _order_results(messages)
    return messages


def _order_results(messages: list[Message]) -> None:
    """Most chat templates show no ids, so the model can pair results with parallel calls only by their order."""
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            continue
        end = index + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        messages[index + 1 : end] = _in_order_of(calls, messages[index + 1 : end])


def _in_order_of(calls: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    ids = [as_text(call.get("id")) for call in calls]
    answered = [as_text(result.get("tool_call_id")) for result in results]
    if not (all(ids) and all(answered) and len(set(ids)) == len(ids)):
        ids = [call["function"]["name"] for call in calls]
        answered = [as_text(result.get("name")) for result in results]
        if sorted(ids) != sorted(answered):  # nothing but their order pairs them
            return results
    waiting: dict[str, list[Message]] = {}
    for key, result in zip(reversed(answered), reversed(results), strict=True):
        waiting.setdefault(key, []).append(result)
    ordered = []
    for key in ids[: len(results)]:
        if not waiting.get(key):
            break
        ordered.append(waiting[key].pop())
    if len(ordered) < len(results):
        raise RowError(
            f"The tool calls {excerpt(ids)} are followed by results for {excerpt(answered)}. "
            "Give each call one result, with its id as tool_call_id."
        )
    return ordered


def read_system(value: Any) -> str:
    """A system prompt that has a column of its own: text, a list of blocks, or Vertex's object with `parts`."""
    if isinstance(value, dict) and "parts" in value:
        value = _as_blocks(value["parts"])
    return only_text(value, "The system prompt") if has_blocks(value) or _is_list_of_objects(value) else as_text(value)


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in as_list(value, "The list of tools"):
        tool = parse_json(tool, "A tool") if isinstance(tool, str) else tool
        if not isinstance(tool, dict):
            raise RowError(f"A tool is {excerpt(tool)}, not an object with a name and parameters.")
        if "name" in tool or "function" in tool or "toolSpec" in tool:
            tools.append(_read_tool(tool))
        elif inner := next((key for key in _TOOL_LISTS if isinstance(tool.get(key), list)), None):
            tools += read_tools(tool[inner])
        elif not tool.keys() & {"cachePoint", "functionCallingConfig", "function_calling_config"}:
            tools.append(tool)
    return tools


def _read_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """In the form of OpenAI's Chat Completions, which is the one that chat templates know."""
    described = tool.get("function", tool.get("toolSpec", tool))
    if not isinstance(described, dict):
        raise RowError(f"A tool is {excerpt(tool)}, not an object with a name and parameters.")
    function = {}
    for key, value in described.items():
        if key in _SCHEMA_KEYS:
            function["parameters"] = value["json"] if isinstance(value, dict) and list(value) == ["json"] else value
        elif key != "cache_control" and (key, value) != ("type", "function"):
            function[key] = value
    return tool | {"function": function} if "function" in tool else {"type": "function", "function": function}


def _read_turn(turn: Any) -> list[Message]:
    """One message; or several, where an API sends the results of tools inside the user's turn."""
    if not isinstance(turn, dict):
        raise RowError(f'it is {excerpt(turn)}, not an object such as {{"role": "user", "content": "Hi"}}.')
    if len(turn) == 2 and turn.get("role") in _USUAL_ROLES and type(turn.get("content")) is str:
        return [{"role": turn["role"], "content": turn["content"]}]  # most messages, and all that follows keeps them
    fields = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    role = _role(fields)
    if "parts" in fields:
        fields["parts"] = _as_blocks(fields["parts"])
    content = _take(fields, CONTENT_KEYS)
    reasoning = as_text(_take(fields, _REASONING_KEYS))
    calls = as_list(_take(fields, ("tool_calls", "function_call")), "tool_calls")
    weight = _weight(fields)
    if media := next((key for key in fields if key in MEDIA_KEYS - {"image", "images"} and fields[key]), None):
        raise RowError(f"it has {media!r}, and only text and images are read.")
    if content is None and not (calls or reasoning):
        raise RowError(f"its content is missing or null: {excerpt(turn)}.")
    results: list[Message] = []
    images: list[Any] = []
    if role == "call":
        content, calls = "", calls + as_list(content, "the tool call")
        if not calls:
            raise RowError("the tool call is empty.")
    elif has_blocks(content) or (role != "tool" and _is_list_of_objects(content)):  # a tool may return any JSON
        content, thought, more_calls, results, images = read_blocks(content)
        reasoning, calls = reasoning or thought, calls + more_calls
    if (calls or reasoning) and role not in ("assistant", "call"):
        raise RowError(f"it has tool calls or reasoning, but its role is {role}. Only the assistant has those.")
    if (images := take_images(fields, images)) and role in ("assistant", "call"):
        raise RowError("it has an image, but is the assistant's, who can only write text. Move it to the user's.")
    if results and role not in ("user", "tool"):
        raise RowError(f"it has the result of a tool, but its role is {role}. Give the result a message of its own.")

    # Other fields, such as a tool's name, are the template's to use.
    message: Message = {**fields, "role": role, "content": as_text(content)}
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    if images:
        message["images"] = images
    if weight == 0:
        message["weight"] = 0
    return results if results and not message["content"].strip() else [*results, message]


def _role(fields: dict[str, Any]) -> str:
    spelt = _take(fields, ROLE_KEYS)
    if spelt is None and "parts" in fields:  # Vertex's default
        return "user"
    role = ROLES.get(str(spelt).strip().lower())
    if role is None:
        problem = "it has no role" if spelt is None else f"the role {excerpt(spelt)} is not known"
        raise RowError(f"{problem}. Use system, user, assistant or tool, or rename roles with KEY.transform.")
    return role


def _as_blocks(parts: Any) -> Any:
    """Vertex's `parts` are never JSON to be trained as it is: a lone one needs no list, and a text needs no object."""
    return [
        {"text": part} if isinstance(part, str) else part for part in (parts if isinstance(parts, list) else [parts])
    ]


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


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
    identity = next(({"id": call[key]} for key in _CALL_ID_KEYS if call.get(key) is not None), {})
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
