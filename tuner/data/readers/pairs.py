"""A preference row of any shape into two conversations, in which the turns that both share are the prompt."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tuner.config.schema.data import COLUMN_ALIASES, PAIR_COLUMNS, SIDES, RowsConfig
from tuner.data.notes import Notes, Place, RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.columns import (
    NAMES,
    RowFormat,
    among,
    find_column,
    listed,
    pasted,
    plain_name,
    without_tool_settings,
)
from tuner.data.readers.examples import Example, ExampleReader, as_messages
from tuner.data.readers.identity import (
    Identity,
    TurnIdentity,
    content_of,
    group_of,
    hash_prompt,
    hash_text,
    pair_prompt_and_turns,
)
from tuner.data.readers.image_rows import PLACEHOLDER, ImageRows, RowImages, images_in
from tuner.data.readers.messages import Message
from tuner.data.readers.unread_columns import refuse_media
from tuner.data.readers.values import as_text, is_missing, parse_cell
from tuner.errors import did_you_mean

_TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:"""
)  # as a table's cell holds them


class Pair(NamedTuple):
    identity: Identity
    shape: RowFormat
    sides: list[Example]  # chosen, then rejected
    turns: list[TurnIdentity]  # the answers before and after the first in which the sides differ
    text: None = None  # it is never plain text


class PairReader:
    def __init__(self, keys: RowsConfig, group_by: str | None, notes: Notes, images: ImageRows | None = None) -> None:
        # Each side is read as a row of its own, and what is noted about both then counts once.
        self._side_notes = Notes()
        plain_keys = replace(keys, format=None, column_map={}, columns=None)
        self._sides = ExampleReader(plain_keys, None, self._side_notes, images=images)
        self._images = images
        self._mapped = {COLUMN_ALIASES.get(part, part): column for part, column in keys.column_map.items()}
        self._notes, self._group_by, self._only = notes, group_by, keys.columns
        self._keys = keys
        self._shape = lru_cache(1000)(self._detect)

    def read(self, place: Place, row: Any) -> Pair:
        if isinstance(row, RowError):
            raise row
        if not isinstance(row, dict):
            raise RowError(f"The row is {excerpt(row)}, not an object with a prompt, chosen and rejected.")
        images = self._images.in_columns(row) if self._images else RowImages()
        shape = self._shape(tuple(images.without(row)))
        if shape.unused:
            refuse_media(row, shape, self._keys, has_tower=self._images is not None)
            self._notes.add("unused_columns", place, *(excerpt(name, 40) for name in shape.unused))
        values = {part: _unwrapped(row[column], column) for part, column in shape.columns.items()}
        if "messages" in values:
            values["prompt"] = values.pop("messages")
        if isinstance(values.get("prompt"), dict) and "messages" in values["prompt"]:  # OpenAI's `input`
            values |= {"prompt": values["prompt"]["messages"], "tools": values["prompt"].get("tools")}

        self._side_notes.clear()
        sides = [self._side(place, values, side, shape, images) for side in SIDES]
        if (shown := images_in(sides[0].messages)) != images_in(sides[1].messages):
            raise RowError("The chosen and the rejected side have different images. They need the same prompt.")
        for kind, note in self._side_notes.items():
            self._notes.add(kind, place, *note.details)
        shared = _mark_prompt(*(side.messages for side in sides))
        prompt, turns = pair_prompt_and_turns(sides[0].messages, sides[1].messages, sides[0].tools)
        answers = hash_text("\0".join(content_of(side.messages[shared:]) for side in sides).strip())
        if self._group_by is not None:
            group = group_of(row, self._group_by)
        elif shown:
            group = sides[0].identity.group
        else:  # tools have no say in a row's share
            group = hash_prompt(content_of(sides[0].messages[:shared])) if sides[0].tools else prompt
        return Pair(Identity(prompt, answers, group, sides[0].identity.original), images.added_to(shape), sides, turns)

    def _side(self, place: Place, values: dict[str, Any], side: str, shape: RowFormat, images: RowImages) -> Example:
        answer, prompt = values[side], values.get("prompt")
        if is_missing(answer):
            raise RowError(f"The column {shape.columns[side]!r} is null.")
        turns = as_messages(answer) or (_transcript(answer) if is_missing(prompt) else [])
        common: dict[str, Any] = {part: values[part] for part in ("system", "tools") if part in values}
        if _holds_prompt(turns, prompt):
            if isinstance(prompt, str) and prompt.strip() not in content_of(turns):
                column = shape.columns.get("prompt") or shape.columns["messages"]
                self._side_notes.add("unused_columns", place, excerpt(column, 40))
            return self._sides.read(place, {"messages": turns, **common}, images)
        if "prompt" not in values and images.values:
            values = values | {"prompt": PLACEHOLDER * len(images.values)}
        if "prompt" not in values:
            columns = {"prompt": (shape.unused or ["YOUR_COLUMN"])[0], **{each: shape.columns[each] for each in SIDES}}
            raise RowError(
                f"The pair has no prompt: {shape.columns[side]!r} is an answer alone, not a conversation. "
                f"Name the prompt's column, for example: {pasted(columns)}"
            )
        common |= {part: values[part] for part in ("prompt", "input", "history") if part in values}
        return self._sides.read(place, {"completion": turns or answer, **common}, images)

    def _detect(self, names: tuple[str, ...]) -> RowFormat:
        if len(names) > limits.MAX_COLUMNS:
            raise limits.too_wide()
        columns = {}
        for part, wanted in self._mapped.items():
            if part not in PAIR_COLUMNS:
                raise RowError(f"KEY.column_map names a {part}, which a pair lacks. Map chosen and rejected.")
            if name := find_column(wanted, names):
                columns[part] = name
            elif part in ("messages", "prompt", *SIDES):
                hint = did_you_mean(wanted, map(str, names))
                raise RowError(f"KEY.column_map names the column {wanted!r}, but the row has {listed(names)}.{hint}")
        for part in (*SIDES, "prompt", "messages", "input", "history", "system", "tools"):
            # Beside a prompt, `messages` is a copy of the chosen side, as in UltraFeedback.
            if part in columns or (part in ("prompt", "messages") and columns.keys() & {"prompt", "messages"}):
                continue
            free = [name for name in among(self._only, names) if name not in columns.values()]
            found = [name for name in free if plain_name(name) in NAMES[part]]
            if part == "prompt":  # `input` is the prompt only where nothing else is
                found = [name for name in found if plain_name(name) not in NAMES["input"]] or found
            if part == "tools":
                found = without_tool_settings(found)
            if len(found) > 1:
                choice = pasted({**self._mapped, part: found[0]})
                raise RowError(f"Both {found[0]!r} and {found[1]!r} could be the {part}. Choose with {choice}")
            if found:
                columns[part] = found[0]
        if not columns.keys() >= set(SIDES):
            guess = pasted({side: columns.get(side, "YOUR_COLUMN") for side in SIDES})
            raise RowError(
                f"DPO needs a chosen and a rejected answer in each row, and the columns are {listed(names)}. "
                f"If two of them are those, say which: {guess}\n"
                "For single answers that are labelled good or bad, set dpo.loss=kto. To learn single answers as they "
                "are, run the recipe full_finetune_distributed, without dpo keys."
            )
        grouping = find_column(self._group_by, names) if self._group_by else None
        unused = tuple(name for name in names if name not in (*columns.values(), grouping))
        parts = (part if part == name else f"{part}: {name}" for part in PAIR_COLUMNS if (name := columns.get(part)))
        return RowFormat("preference", columns, unused, f"preference ({', '.join(parts)})")


def _unwrapped(value: Any, column: str) -> Any:
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        try:
            parsed = parse_cell(value, column)
        except RowError:  # an answer that only starts like JSON
            return value
        return parsed if as_messages(parsed) else value
    return value


def _transcript(text: Any) -> list[Message]:
    before, *parts = _TRANSCRIPT.split(as_text(text))
    if before.strip():
        return []
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[name], "content": said} for name, said in zip(parts[::2], parts[1::2], strict=True)]


def _holds_prompt(turns: list[Message], prompt: Any) -> bool:
    """Whether a side is the whole conversation, and not what follows the prompt's column."""
    opening = next((turn for turn in turns if turn["role"] in ("user", "assistant")), None)
    if opening is None or opening["role"] != "user":
        return False
    if not (earlier := as_messages(prompt)):
        return True
    return opening["content"] == next((turn["content"] for turn in earlier if turn["role"] == "user"), None)


def _mark_prompt(chosen: list[Message], rejected: list[Message]) -> int:
    """Leave the shared turns untrained, and count them. If all are shared, the last stays the answer."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) and _said(chosen[shared]) == _said(rejected[shared]):
        shared += 1
    if shared == len(chosen) == len(rejected):
        shared -= 1
    elif shared in (len(chosen), len(rejected)):
        raise RowError(f"One side ends after message {shared}, where the other goes on, so it has no answer.")
    elif {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise RowError(f"The sides first differ in message {shared + 1}, before an answer. They need the same prompt.")
    for turn in (*chosen[:shared], *rejected[:shared]):
        if turn["role"] == "assistant":
            turn["weight"] = 0
    return shared


def _said(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != "weight"}
