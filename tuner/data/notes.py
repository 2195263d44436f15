"""What was dropped, changed or noticed in the rows, with the places where it happened."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.core.terminal import printable

_PLACES_KEPT = 1000
_DETAILS_KEPT = 20

SKIPPED = "skipped"
EMPTY = "nothing_to_train"
CUT_AWAY = "answer_cut_off"
TRUNCATED = "truncated"
SAME_SIDES = "same_sides"
SAME_WHEN_CUT = "same_when_cut"
MARKER_AS_TEXT = "marker_as_text"
END_WRITTEN_TWICE = "end_written_twice"

# Notes name keys without their section, which `KEY.` stands for, so that a cached note suits any section.
_WORDING = {
    SKIPPED: "broken, and skipped",
    EMPTY: "nothing to train, so left out",
    CUT_AWAY: "no answer within tokenizer.max_seq_len, so left out",
    TRUNCATED: "truncated at tokenizer.max_seq_len",
    SAME_SIDES: "chosen and rejected are identical, so left out",
    SAME_WHEN_CUT: "chosen and rejected are identical within tokenizer.max_seq_len, so left out",
    "empty_turn": "an assistant turn is empty, and is not trained",
    "empty_prompt": "a user's turn is empty",
    MARKER_AS_TEXT: "a message spells a turn marker, which stays text (rows that mark their own turns need "
    "tokenizer.chat_template=raw)",
    END_WRITTEN_TWICE: "an answer ends with an end token, which the chat template adds too, so it is trained once",
    "special_token": "the text spells a special token, and the model will read it as one",
    "unused_columns": "columns not used (KEY.column_map can name them)",
    "object_answer": "the answer is a list or an object, and is trained as JSON",
    "garbled": "the first of a few in its file that look garbled (mojibake), and are read as they are",
    "tools_not_shown": "the chat template shows tool calls, but not the list of tools",
    "filtered": "left out by KEY.transform",
    "title": "above the table's header, so left out",
    "local_date": "a date in the format that follows each computer's settings, read as year-month-day",
    "no_end_token": "the tokens that are trained include no end token, so these rows don't teach the model to stop",
    "repeated_header": "the table's header again, so left out",
    "system_replaced": "system message replaced by KEY.system_prompt",
    "reasoning_dropped": "reasoning left out by KEY.drop_reasoning",
    "reasoning_inlined": "reasoning trained inside <think> tags, as the chat template has no place for it",
    "split_turns": "several sequences, as the chat template rewrites earlier turns",
    "split_text": "long text, split into several rows",
}
_HARMLESS = {
    END_WRITTEN_TWICE,
    "title",
    "local_date",
    "reasoning_dropped",
    "split_turns",
    "split_text",
    "filtered",
    "system_replaced",
    "object_answer",
}


class RowError(Exception):
    """One row cannot be used. The message gives the cause; whoever catches it knows the place."""


class Place(NamedTuple):
    file: int  # index among the section's files
    line: int  # from 1; the row's number where there are no lines


class FileName(NamedTuple):
    name: str
    unit: str = "line"


@dataclass
class Note:
    count: int = 0
    places: list[Place] = field(default_factory=list)
    details: dict[str, Place] = field(default_factory=dict)  # each distinct detail, where it was first seen


class Notes(dict[str, Note]):
    """Notes by kind."""

    def add(self, kind: str, place: Place, *details: str) -> None:
        note = self.get(kind) or self.setdefault(kind, Note())
        note.count += 1
        if len(note.places) < _PLACES_KEPT:
            note.places.append(place)
        for detail in details:
            if len(note.details) < _DETAILS_KEPT:
                note.details.setdefault(detail, place)

    def count(self, kind: str) -> int:
        return self[kind].count if kind in self else 0

    def sentences(self, key: str, files: Sequence[FileName], most: int = 5) -> list[tuple[bool, str]]:
        """Each note in words, after whether it deserves a warning."""
        found = []
        for kind in filter(self.__contains__, _WORDING):
            note = self[kind]
            text = f"{counted(note.count, 'row')}: {_WORDING[kind]}"
            if note.details and kind != SKIPPED:
                text += ": " + ", ".join(note.details)
            text += f" ({describe_places(note.places, files, note.count, most)})"
            if kind == SKIPPED:
                for cause, place in list(note.details.items())[:most]:
                    text += f"\n  {describe_places([place], files)}: {cause}"
            found.append((kind not in _HARMLESS, in_section(text, key)))
        return found


def describe_places(places: Sequence[Place], files: Sequence[FileName], total: int | None = None, most: int = 5) -> str:
    """Such as `a.jsonl, lines 3, 8 and 40 more`."""
    lines: dict[int, list[str]] = {}
    for file, line in places[:most]:
        lines.setdefault(file, []).append(str(line))
    text = "; ".join(
        f"{files[file].name}, {_noun_for(len(numbers), files[file].unit)} {', '.join(numbers)}"
        for file, numbers in lines.items()
    )
    more = (len(places) if total is None else total) - len(places[:most])
    return printable(f"{text} and {more:,} more" if more else text)


def in_section(message: str, key: str) -> str:
    """A message with its keys spelt out for one section, safe to print."""
    return printable(re.sub(r"\bKEY\.(?=[a-z])", f"{key}.", message))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {_noun_for(count, noun)}"


def _noun_for(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def excerpt(value: object, length: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= length else text[:length] + "..."
