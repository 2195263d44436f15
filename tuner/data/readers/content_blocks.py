"""A message's content as a list of blocks, in the spellings of OpenAI, Anthropic, Bedrock and Vertex."""

from typing import Any, NamedTuple

from tuner.data.notes import RowError, excerpt
from tuner.data.readers.image_parts import SLOT, is_image_block, own_image
from tuner.data.readers.values import as_list, as_text

# A block's kind is its `type` or, for Bedrock and Vertex, the name of its field.
_TEXT = {"text", "input_text", "output_text"}
_REASONING = {"reasoning", "thinking", "reasoningContent"}
_CALLS = {"tool_call", "tool_use", "toolUse", "functionCall", "function_call"}
_RESULTS = {"tool_result", "toolResult", "functionResponse", "function_response"}
_NOTHING_TO_READ = {"cachePoint", "redacted_thinking"}
_MEDIA = {"image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file", "input_file"}
_MEDIA_FIELDS = {"inlineData", "inline_data", "fileData", "file_data"}
_KNOWN = _TEXT | _REASONING | _CALLS | _RESULTS | _NOTHING_TO_READ | _MEDIA | _MEDIA_FIELDS
_ONLY = "Only text, images, reasoning, tool calls and results are read."
_ANNOTATIONS = {"thought", "thoughtSignature", "thought_signature", "cache_control", "annotations", "citations"}


class Content(NamedTuple):
    text: str
    reasoning: str
    calls: list[Any]
    results: list[dict[str, Any]]  # each as a message with the role `tool`
    images: list[Any]  # one for each SLOT in the text: its block, or None for a placeholder


def has_blocks(value: Any) -> bool:
    """Whether content is made of blocks that we know, and is not some other JSON."""
    if isinstance(value, list):
        return any(isinstance(item, dict) and _kind(item) in _KNOWN for item in value)
    return _is_text_block(value)


def is_typed_blocks(value: Any) -> bool:
    """Stricter, for a prompt's or an answer's column, which may well hold JSON with fields named `type` and `text`."""
    return (
        isinstance(value, list)
        and any(map(_is_text_block, value))
        and all(isinstance(item, dict) and str(item.get("type")) in _KNOWN for item in value)
    )


def _is_text_block(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() - _ANNOTATIONS == {"type", "text"} and str(value["type"]) in _TEXT


def read_blocks(blocks: Any) -> Content:
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Any] = []
    results: list[dict[str, Any]] = []
    images: list[Any] = []
    for block in blocks if isinstance(blocks, list) else [blocks]:
        block = block if isinstance(block, dict) else {"text": block}
        kind = _kind(block) or ("text" if "text" in block else None)
        if kind in _TEXT:
            (thoughts if block.get("thought") else texts).append(_text(block, kind))
        elif kind == "reasoningContent":
            thoughts.append(as_text(_object(_object(block[kind]).get("reasoningText", {})).get("text")))
        elif kind in _REASONING:
            thoughts.append(_text(block, kind))
        elif kind in _CALLS:
            held = _value(block, kind)
            calls += [block] if held is None else as_list(held, "the tool call")
        elif kind in _RESULTS:
            results.append(_result(_object(block.get(kind, block))))
        elif is_image_block(block, kind):
            texts.append(SLOT)
            images.append(own_image(block))
        elif kind in _MEDIA | _MEDIA_FIELDS:
            raise RowError(f"it has a block of type {kind!r}. {_ONLY}")
        elif kind not in _NOTHING_TO_READ:
            raise RowError(
                f"the block {excerpt(block)} is not known. {_ONLY} If the content is meant as JSON, write it as a "
                "string."
            )
    return Content("".join(texts), "".join(thoughts), calls, results, images)


def result_text(output: Any) -> str:
    """What a tool returned: text, blocks, or any JSON."""
    if not isinstance(output, list):
        return as_text(output)
    blocks = [{"text": item["json"]} if isinstance(item, dict) and list(item) == ["json"] else item for item in output]
    return only_text(blocks, "The result of a tool") if has_blocks(blocks) else as_text(output)


def only_text(blocks: Any, what: str) -> str:
    """The text of blocks, in a place that can hold nothing else."""
    try:
        content = read_blocks(blocks)
    except RowError as error:
        raise RowError(f"{what}: {error}") from None
    if content.images:
        raise RowError(f"{what} has an image, but can hold only text.")
    if content.reasoning or content.calls or content.results:
        raise RowError(f"{what} has reasoning, tool calls or their results, but can hold only text.")
    return content.text


def _kind(block: dict[str, Any]) -> str | None:
    if "type" in block:
        return str(block["type"])
    fields = [name for name, value in block.items() if name not in _ANNOTATIONS and value is not None]
    if len(fields) == 1 and (fields[0] == "text" or isinstance(block[fields[0]], dict)):
        return str(fields[0])
    return None


def _value(block: dict[str, Any], kind: str | None) -> Any:
    return next((block[key] for key in ("text", "value", "content", kind) if key and block.get(key) is not None), None)


def _text(block: dict[str, Any], kind: str | None) -> str:
    if (value := _value(block, kind)) is None:
        raise RowError(f"the block {excerpt(block)} has no text.")
    return as_text(value)


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RowError(f"a block holds {excerpt(value)}, not an object.")
    return value


def _result(result: dict[str, Any]) -> dict[str, Any]:
    output = next((result[key] for key in ("content", "response", "value", "text") if key in result), None)
    message = {"role": "tool", "content": result_text(output)}
    if call := next((result[key] for key in ("tool_use_id", "toolUseId", "tool_call_id", "id") if key in result), None):
        message["tool_call_id"] = call
    if "name" in result:
        message["name"] = result["name"]
    return message
