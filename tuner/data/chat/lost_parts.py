"""Which parts of a conversation a chat template leaves out.

A part counts as rendered only if changing it changes the rendering: its words may well occur elsewhere in the text.
So each part gets a number of its own, and one more rendering shows which of the numbers come through.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tuner.data.notes import RowError, excerpt
from tuner.data.readers.examples import is_trained
from tuner.data.readers.messages import Message

REASONING = "the reasoning"
_TAG = "7391052846"  # digits, which survive a change of case and any quoting
_TAGS = re.compile(rf"{_TAG}\d{{6}}")


class LostPart(NamedTuple):
    message: int  # its index
    description: str


def is_plain(messages: list[Message], first: int) -> bool:
    """Whether the messages from `first` on are plain turns in their usual order, as every template was probed with."""
    for index in range(first, len(messages)):
        message, role = messages[index], messages[index]["role"]
        if "tool_calls" in message or "reasoning_content" in message or "</think>" in message["content"]:
            return False
        if index > 0 and (role not in ("user", "assistant") or role == messages[index - 1]["role"]):
            return False
    return True


def find_lost_parts(
    messages: list[Message], first: int, text: str, render: Callable[[list[Message]], str]
) -> list[LostPart]:
    """The parts of the messages from `first` on that are missing from `text`, which `render` made of them all."""
    parts: dict[str, LostPart] = {}

    def tagged(index: int) -> Message:
        def tag(value: str, description: str) -> str:
            if not (words := value.rstrip()):
                return value
            number = f"{_TAG}{len(parts):06}"
            parts[number] = LostPart(index, description)
            return words + number + value[len(words) :]

        return _with_tags(messages[index], tag)

    try:
        changed = render(messages[:first] + [tagged(index) for index in range(first, len(messages))])
    except RowError:
        return []  # the template reads the values that were changed, and has no use for the new ones
    shown = Counter(_TAGS.findall(changed)) - Counter(_TAGS.findall(text))
    return [part for number, part in parts.items() if number not in shown]


def _with_tags(message: Message, tag: Callable[[str, str], str]) -> Message:
    message = {**message}
    content = message["content"]
    if message["role"] != "assistant":
        message["content"] = tag(content, f"the text {excerpt(content.strip(), 40)}")
    elif is_trained(message):  # templates shorten the answers that are only context, as they do when serving
        if "reasoning_content" in message:
            message["reasoning_content"] = tag(message["reasoning_content"], REASONING)
        pieces = re.split("(</?think>)", content)
        for index in range(0, len(pieces), 2):
            words = f"the text {excerpt(pieces[index].strip(), 40)}"
            pieces[index] = tag(pieces[index], REASONING if "</think>" in pieces[index:] else words)
        message["content"] = "".join(pieces)
    if "tool_calls" in message:
        calls = [(call, call["function"]["name"]) for call in message["tool_calls"]]
        message["tool_calls"] = [
            {**call, "function": {**call["function"], "name": tag(name, f"a call of the tool {name}")}}
            for call, name in calls
        ]
    return message
