"""Hashes that tell rows apart by what the model is shown. They owe nothing to the tokenizer or to a row's place.

An answer's context is the text of all the messages before it, without regard to case or spacing, with the row's tools.
Run folders store these hashes, and they decide which rows are held out, so they must never change.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tuner.data.notes import RowError, excerpt
from tuner.data.readers.columns import find_column
from tuner.data.readers.messages import Message
from tuner.data.readers.values import as_text


class Identity(NamedTuple):
    prompt: int  # the context of the answer that the row is about: its last, or a pair's first
    answer: int
    group: int  # decides the row's share, unless it continues or repeats another row
    original: int  # the prompt as the file has it, before any setting changes it


class TurnIdentity(NamedTuple):
    """One of a conversation's other answers."""

    context: int
    trained: bool
    asked: bool  # a user spoke before it, so it is not an opening that any conversation may have


IDENTITY_FIELDS = [(name, "<u8") for name in Identity._fields]
TURN = np.dtype([("row", "<u4"), ("context", "<u8"), ("trained", "?"), ("asked", "?")])


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def content_of(messages: Sequence[Message]) -> str:
    return "\n".join(map(_content, messages))


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def hash_prompt(text: str) -> int:
    return xxhash.xxh3_64_intdigest(_normalised(text))


def group_of(row: dict[str, Any], group_by: str) -> int:
    column = find_column(group_by, row)
    if column is None or not as_text(row[column]).strip():
        raise RowError(f"The row has no {group_by!r}, which group_by names. It has {excerpt(list(row))}.")
    return hash_text(as_text(row[column]).strip())


def turns_of(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> dict[int, TurnIdentity]:
    """Every assistant's message, by its index. The text is hashed once, however many answers there are."""
    seed = hash_text(json.dumps(tools, sort_keys=True, default=str)) if tools else 0
    digest, separator, asked = xxhash.xxh3_64(seed=seed), b"", False
    turns = {}
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "assistant":
            turns[index] = TurnIdentity(digest.intdigest(), is_trained(message), asked)
        if index == len(messages) - 1:
            break
        asked = asked or role == "user"
        if text := _normalised_system(message["content"]) if role == "system" else _normalised(_content(message)):
            digest.update(separator + text)
            separator = b" "
    return turns


def prompt_and_turns(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> tuple[int, list[TurnIdentity]]:
    """The context of a conversation's last trained answer (0 if it has none), and its other answers."""
    turns = turns_of(messages, tools)
    trained = [index for index, turn in turns.items() if turn.trained]
    prompt = turns.pop(trained[-1]).context if trained else 0
    return prompt, list(turns.values())


def pair_prompt_and_turns(
    chosen: Sequence[Message], rejected: Sequence[Message], tools: Sequence[dict[str, Any]]
) -> tuple[int, list[TurnIdentity]]:
    """Likewise for a pair, whose prompt is all that comes before the first trained answer."""
    turns = turns_of(chosen, tools)
    first = next((index for index, turn in turns.items() if turn.trained), len(chosen))
    prompt = turns.pop(first).context if first in turns else 0
    later = turns_of(rejected, tools) if len(rejected) > first + 1 else {}
    return prompt, [*turns.values(), *(turn for index, turn in later.items() if index > first)]


def _content(message: Message) -> str:
    if "tool_calls" not in message:
        return message["content"]
    return message["content"] + "".join(as_text(call["function"]) for call in message["tool_calls"])


def _normalised(text: str) -> bytes:
    return " ".join(text.casefold().split()).encode(errors="surrogatepass")


_normalised_system = lru_cache(16)(_normalised)  # most rows share one, and it may be long
