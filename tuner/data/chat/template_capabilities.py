"""What a chat template does with each part of a conversation, learnt by rendering small made-up ones."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from os.path import commonprefix
from typing import Any

from tuner.data.chat.renderer import Renderer
from tuner.data.images.image_file import MARK
from tuner.data.notes import RowError
from tuner.data.readers.messages import Message, as_text

QUESTION, ANSWER, _FOLLOW_UP, _THOUGHT, _SYSTEM, _VALUE, _RESULT, _PURPOSE = (
    f"probe{name}" for name in ("Question", "Answer", "FollowUp", "Thought", "System", "Value", "Result", "Purpose")
)
_ASKED: Message = {"role": "user", "content": QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": ANSWER}
_CALLED: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "probe_tool", "arguments": {"query": _VALUE}}}],
}
_RETURNED: Message = {"role": "tool", "name": "probe_tool", "content": _RESULT}
_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string", "description": "What"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": _PURPOSE, "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class MessageFormat:
    """The form in which a template wants its messages."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    null_content: bool = False  # beside tool calls
    call_ids: bool = False
    developer: bool = False
    image_as_text: str | None = None  # what to write for an image, where the template does not take it as a part

    def __call__(self, messages: Iterable[Message]) -> list[Message]:
        formatted, waiting = [], []
        for index, message in enumerate(messages):
            message = {**message}
            if message["role"] == "developer" and not self.developer:
                message["role"] = "system"
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
            if message.get("images"):
                message["content"] = self._with_images(message["content"])
                del message["images"]
            if self.content_as_parts and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "tool_calls" in message:
                calls = enumerate(message["tool_calls"])
                message["tool_calls"] = [self._call(call, f"c{index:04}n{number:03}") for number, call in calls]
                waiting = [call.get("id") for call in message["tool_calls"]]
                if self.null_content and not message["content"]:
                    message["content"] = None
            elif self.call_ids and message["role"] == "tool" and waiting:
                message.setdefault("tool_call_id", waiting.pop(0))
            formatted.append(message)
        return formatted

    def _with_images(self, content: str) -> Any:
        texts = MARK.split(content)
        if self.image_as_text is not None:
            return self.image_as_text.join(texts)
        parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
        return [part for part in parts[1:] if part.get("text") != ""]

    def _call(self, call: dict[str, Any], spare_id: str) -> dict[str, Any]:
        if self.arguments_as_text:
            call = {**call, "function": {**call["function"], "arguments": as_text(call["function"]["arguments"])}}
        return {"id": spare_id, **call} if self.call_ids else call  # Mistral's must have nine letters and digits


@dataclass(frozen=True)
class TemplateCapabilities:
    message_format: MessageFormat
    header: str  # what follows the user's words when the assistant is to speak
    lead: str  # what the template puts between that and the assistant's words
    terminator: str  # the marker that ends an answer
    trailer: str  # what follows the terminator at the end of a conversation
    stop: str  # to append to an answer, where the template ends it with no marker of its own
    stop_after_calls: str
    separates_turns: bool  # whether it puts anything between a question and its answer
    between_turns: frozenset[str]  # the markers that it writes there, less those around reasoning
    around_system: frozenset[str]  # likewise, before the first question
    shows_system: bool
    shows_reasoning: bool
    shows_tools: bool
    shows_calls: bool
    shows_results: bool


def marker_pattern(added_tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the tokenizer's added tokens, and text that looks like one."""
    odd = (token for token in added_tokens if token.strip() and not re.fullmatch(r"<[^<>\s]+>", token))
    return re.compile("|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), r"<[^<>\s]+>"]))


def shared_length(prompt: str, text: str) -> int:
    """How far two texts agree, not counting half a marker such as the `<` of `<think>` and `</think>`."""
    length = len(commonprefix([prompt, text]))  # noqa: RUF071
    half = re.search(r"<[^<>\s]*\Z", prompt[max(0, length - 40) : length]) if length < len(prompt) else None
    return length - len(half[0]) if half else length


def probe_template(
    render: Renderer, markers: re.Pattern[str], end_of_text: str | None, source: str
) -> TemplateCapabilities:
    """Raises RowError, with the reason, for a template that cannot be trained."""
    message_format = _content_format(render, MessageFormat(developer="developer" in source))

    def attempt(messages: list[Message], tools: Any = None, form: MessageFormat | None = None) -> str:
        with suppress(RowError):
            return render((form or message_format)(messages), tools)
        return ""

    forms = (
        replace(message_format, call_ids=ids, null_content=null, arguments_as_text=text)
        for ids, null, text in product((False, True), repeat=3)
    )
    calling = next((form for form in forms if _VALUE in attempt([_ASKED, _CALLED], _TOOLS, form)), None)
    message_format = calling or message_format
    with_result = attempt([_ASKED, _CALLED, _RETURNED, _ANSWERED], _TOOLS)
    thinking = [attempt([_ASKED, {**turn, "reasoning_content": _THOUGHT}], _TOOLS) for turn in (_ANSWERED, _CALLED)]

    header = render(message_format([_ASKED]), prompt=True).rpartition(QUESTION)[2]
    before, _, tail = render(message_format([_ASKED, _ANSWERED])).rpartition(QUESTION)[2].rpartition(ANSWER)
    longer = attempt([_ASKED, _ANSWERED, {"role": "user", "content": _FOLLOW_UP}, _ANSWERED])
    between = longer.partition(ANSWER)[2].partition(_FOLLOW_UP)[0]

    closing = list(markers.finditer(tail))
    stop = stop_after_calls = ""
    if closing:
        # All that also ends an earlier answer ends the turn. More than that belongs to the conversation's end.
        last = closing[-1] if between.startswith(tail.rstrip()) else closing[0]
        terminator, trailer = last[0], tail[last.end() :]
    else:
        # GLM's models stop by starting the next role's turn; with no marker at all, a model stops at end-of-text.
        following = markers.match(between.lstrip())
        terminator = stop = stop_after_calls = following[0] if following else end_of_text or ""
        trailer = tail[len(tail.rstrip()) :]
        if not terminator:
            raise RowError("It ends a turn with no token and the tokenizer has no eos_token, so no answer would end.")
        called = attempt([_ASKED, _CALLED], _TOOLS)
        after_calls = markers.match(with_result[len(called) :].lstrip()) if with_result.startswith(called) else None
        if following and after_calls:
            stop_after_calls = after_calls[0]

    with_system = attempt([{"role": "system", "content": _SYSTEM}, _ASKED])
    reasoning_tags = {"<think>", "</think>"} | _markers_around(_THOUGHT, thinking, markers)
    reasoning_tags -= _markers_around(_FOLLOW_UP, [longer], markers)  # gpt-oss wraps every message in the same two
    return TemplateCapabilities(
        message_format=message_format,
        header=header,
        lead=before[shared_length(header, before) :],
        terminator=terminator,
        trailer=trailer,
        stop=stop,
        stop_after_calls=stop_after_calls,
        separates_turns=bool(header or before),
        between_turns=frozenset(markers.findall(header + before + between + tail + stop_after_calls)) - reasoning_tags,
        around_system=frozenset(markers.findall(with_system.partition(QUESTION)[0])) - reasoning_tags,
        shows_system=_SYSTEM in with_system,
        shows_reasoning=any(_THOUGHT in text for text in thinking),
        shows_tools=_PURPOSE in attempt([_ASKED, _ANSWERED], _TOOLS),
        shows_calls=calling is not None,
        shows_results=_RESULT in with_result,
    )


def with_image_format(capabilities: TemplateCapabilities, render: Renderer, written: str) -> TemplateCapabilities:
    """`written` stands for an image in a prompt. A model's own template writes that for a part of type `image`."""
    form = capabilities.message_format
    with suppress(RowError):
        text = render([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}])
        if text.count(written) == 1 and QUESTION in text:
            return capabilities
    return replace(capabilities, message_format=replace(form, image_as_text=written))


def _markers_around(word: str, texts: list[str], markers: re.Pattern[str]) -> set[str]:
    """The nearest on each side of the word, in the texts that have it."""
    found: set[str] = set()
    for before, shown, after in (text.partition(word) for text in texts):
        if shown:
            found.update(markers.findall(before)[-1:], markers.findall(after)[:1])
    return found


def _content_format(render: Renderer, message_format: MessageFormat) -> MessageFormat:
    failures = []
    for form in (message_format, replace(message_format, content_as_parts=True)):
        try:
            text = render(form([_ASKED, _ANSWERED]))
        except RowError as error:
            failures.append(error)
            continue
        if QUESTION in text and ANSWER in text.rpartition(QUESTION)[2]:
            return form
    raise failures[0] if failures else RowError("It does not show the user's words and then the assistant's.")
