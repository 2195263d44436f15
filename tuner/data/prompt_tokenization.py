"""Prompts into tokens. Each becomes one sequence with nothing trained, and a record of what its rewards get."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tuner.data.encoder import Encoded
from tuner.data.notes import CUT_AWAY, Place, RowError
from tuner.data.readers.examples import Example
from tuner.data.readers.image_rows import images_in
from tuner.data.readers.prompts import PromptReader
from tuner.data.token_cache import Entry
from tuner.data.tokenization import Rendered, RowTokenizer, check_characters
from tuner.data.tool_definitions import beside_own_tools, tool_definitions

PROMPTS, _BOUNDS = "prompts", "prompt_bounds"  # the names of arrays in the cache's entry


class PromptRecords:
    """For each row of a corpus: its `prompt`, `messages`, `tools` and `columns`."""

    def __init__(self, entry: Entry) -> None:
        self._bytes, self._bounds = entry.array(PROMPTS, np.uint8), entry.array(_BOUNDS, "<i8")

    def __getitem__(self, row: int) -> dict[str, Any]:
        return json.loads(self._bytes[self._bounds[row] : self._bounds[row + 1]].tobytes())


class _RenderedPrompt(NamedTuple):
    text: str
    record: bytes
    columns: bytes  # they decide the rewards, so they enter the row's digest
    end_token: int | None  # at which the model's answer stops


class PromptTokenizer(RowTokenizer):
    reader = PromptReader

    def write(self, folder: Path) -> dict[str, Any]:
        self._bounds = [0]
        with (folder / PROMPTS).open("wb") as self._file:
            learnt = super().write(folder)
        np.array(self._bounds, "<i8").tofile(folder / _BOUNDS)
        return learnt | {PROMPTS: True}

    @cached_property
    def _configured_tools(self) -> list[dict[str, Any]]:
        return tool_definitions(self._section.cfg)

    def _render(self, example: Example, place: Place) -> list[Any]:
        """As `PromptEncoder` does, so that the export is asked as it was trained."""
        tokenizer = self._tokenizer
        messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in example.messages[:-1]]
        tools = beside_own_tools(example.tools, self._configured_tools)
        prompt = messages[-1]["content"] if example.asks_in_text else messages
        end_token: int | None
        if "default" not in tokenizer.templates and len(messages) == 1 and not (tools or images_in(messages)):
            text = tokenizer.backend.decode(tokenizer.opening, skip_special_tokens=False) + messages[0]["content"]
            messages, end_token = [], tokenizer.end_of_text()
        else:
            chat = tokenizer.chat(bool(tools))
            text, end_token = chat.prompt(messages, tools), tokenizer.backend.token_to_id(chat.capabilities.terminator)
        check_characters(text)
        columns = dict(sorted((example.columns or {}).items()))
        record = {"prompt": prompt, "messages": messages, "tools": tools, "columns": columns}
        return [_RenderedPrompt(text, _as_json(record), _as_json(columns), end_token)]

    def _add_conversation(self, row: Rendered, encodings: Iterator[Encoded]) -> None:
        prompt: Any = row.sequences[0]
        tokens = next(encodings).tokens
        if len(tokens) >= self._max_length:  # cutting a prompt would change the question
            self._notes.add(CUT_AWAY, row.place)
            return
        self._add_row(row, [(tokens, np.zeros(len(tokens), bool))])
        *span, digest = self._arrays["sequences"][-1]
        self._arrays["sequences"][-1] = (*span, xxhash.xxh3_64_intdigest(prompt.columns, seed=digest))
        self._bounds.append(self._bounds[-1] + self._file.write(prompt.record))
        if prompt.end_token is not None:
            self._turn_ends[prompt.end_token] += 1


def _as_json(value: Any) -> bytes:
    try:
        return json.dumps(value, default=_plain).encode()
    except (TypeError, ValueError) as error:  # a key that is a tuple, or a value that holds itself
        raise RowError(f"A column cannot be stored as JSON: {error}. Change it with KEY.transform.") from None


def _plain(value: Any) -> Any:
    """What JSON has no type for. A date or a decimal becomes its text."""
    if isinstance(value, bytes):
        raise RowError("A column holds raw bytes. Decode it with KEY.transform, or leave it out with KEY.columns.")
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
