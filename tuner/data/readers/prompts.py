"""A row of any shape into a prompt, and the columns that its rewards get."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from tuner.config.schema.data import COLUMN_ALIASES, RowsConfig
from tuner.data.notes import Notes, Place, RowError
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
from tuner.data.readers.examples import Example, ExampleReader, as_messages, as_object
from tuner.data.readers.identity import content_of, group_of, hash_text
from tuner.data.readers.image_rows import ImageRows, RowImages
from tuner.data.readers.messages import Message, read_messages
from tuner.data.readers.roles import is_message
from tuner.data.readers.values import MEDIA_KEYS, as_list, as_text, is_missing
from tuner.errors import did_you_mean

ANSWER = "answer"  # the column that `tune eval`'s scores compare with
_ASKING = ("messages", "prompt", "text")  # the parts that can hold the prompt
_BESIDE = {"messages": ("system", "tools"), "prompt": ("input", "system", "history", "tools"), "text": ()}


class PromptReader:
    """A row has the hashes that it would have as a supervised one, so the same rows are held out for both."""

    def __init__(self, keys: RowsConfig, group_by: str | None, notes: Notes, images: ImageRows | None = None) -> None:
        plain_keys = replace(keys, format=None, column_map={}, columns=None)
        self._exchanges, self._images = ExampleReader(plain_keys, None, notes, images=images), images
        self._mapped = {COLUMN_ALIASES.get(part, part): column for part, column in keys.column_map.items()}
        self._keys, self._group_by = keys, group_by
        self._shape = lru_cache(1000)(self._detect)

    def read(self, place: Place, row: Any) -> Example:
        row = as_object(row, self._keys, '{"prompt": ...}')
        images = self._images.in_columns(row) if self._images else RowImages()
        whole, row = row, images.without(row)
        shape = self._shape(tuple(row))
        values = {part: row[column] for part, column in shape.columns.items()}
        asking = shape.columns[shape.family]
        prompt, answer = _prompt_and_answer(values, shape.family, asking)
        if not (isinstance(prompt, str) and isinstance(values.get("input"), str | None)):
            values.pop("input", None)  # such as a program's test cases, which only the rewards may see

        kept = [name for name in row if name in shape.columns.values() or among(self._keys.columns, [name])]
        media = {name: row[name] for name in kept if plain_name(name) in MEDIA_KEYS}
        beside = {part: values[part] for part in _BESIDE[shape.family] if part in values}
        # Any answer will do here: it marks the place where the prompt ends.
        exchange = self._exchanges.read(place, {"prompt": prompt, "completion": "?", **beside, **media}, images)
        identity = exchange.identity._replace(answer=hash_text(content_of([answer]).strip()))
        if self._group_by is not None:
            identity = identity._replace(group=group_of(whole, self._group_by))

        columns = {str(name): row[name] for name in kept if name != asking and name not in media}
        if (answer["content"] or "tool_calls" in answer) and shape.columns.get("completion") != ANSWER:
            columns[ANSWER] = answer if "tool_calls" in answer else answer["content"]
        messages = [*exchange.messages[:-1], answer]
        in_text = isinstance(prompt, str) and "history" not in beside
        return exchange._replace(
            identity=identity, shape=images.added_to(shape), messages=messages, columns=columns, asks_in_text=in_text
        )

    def _detect(self, names: tuple[str, ...]) -> RowFormat:
        """Unlike a supervised row, a prompt may have any other columns, whatever their names."""
        if len(names) > limits.MAX_COLUMNS:
            raise limits.too_wide()
        mapped = {part: name for part, wanted in self._mapped.items() if (name := find_column(wanted, names))}
        if missing := next((part for part in _ASKING if part in self._mapped and part not in mapped), None):
            raise RowError(
                f"KEY.column_map names the column {self._mapped[missing]!r}, but the row has {listed(names)}."
                f"{did_you_mean(self._mapped[missing], map(str, names))}"
            )
        free = [name for name in among(self._keys.columns, names) if name not in mapped.values()]
        if find_column("b", free):  # then A is one of a question's choices, and not short for its answer
            free = [name for name in free if plain_name(name) != "a"]
        found = {part: [name for word in NAMES[part] for name in free if plain_name(name) == word] for part in NAMES}
        # TRL's names come first: its rows often keep the columns from which `prompt` was made.
        found["prompt"] = (
            [name for name in found["prompt"] if plain_name(name) == "prompt"]
            or [name for name in found["prompt"] if name not in found["input"]]
            or found["prompt"]
        )
        found["completion"] = [name for name in found["completion"] if name == ANSWER] or found["completion"]
        found["tools"] = without_tool_settings(found["tools"])
        found |= {part: [name] for part, name in mapped.items()}
        found["input"] = [name for name in found["input"] if name not in found["prompt"]]

        family = self._family(found, names)
        if len(found[family]) > 1:
            raise RowError(
                f"Both {found[family][0]!r} and {found[family][1]!r} could be the prompt. "
                f"Choose with {pasted({**mapped, family: found[family][0]})}"
            )
        columns = {part: found[part][0] for part in (family, *_BESIDE[family], "completion") if len(found[part]) == 1}
        parts = ", ".join(part if part == column else f"{part}: {column}" for part, column in columns.items())
        return RowFormat(family, columns, (), f"prompts ({parts})")

    def _family(self, found: dict[str, list[str]], names: tuple[str, ...]) -> str:
        """Which part holds the prompt."""
        by_format = {"sharegpt": "messages", "alpaca": "prompt", "prompt_completion": "prompt"}
        if self._keys.format:
            wanted = [by_format.get(self._keys.format, self._keys.format)]
        elif named := [part for part in _ASKING if part in self._mapped]:
            wanted = named
        else:
            wanted = ["prompt"] if find_column("prompt", found["prompt"]) else list(_ASKING)
        if family := next((part for part in wanted if found[part]), None):
            return family
        raise RowError(
            f"None of the columns {listed(names)} is known as a prompt. A table needs a header that names them. "
            f"Say which it is, for example: {pasted({'prompt': names[0] if names else 'YOUR_COLUMN'})}"
        )


def _prompt_and_answer(values: dict[str, Any], family: str, column: str) -> tuple[str | list[Message], Message]:
    """The answer is that of the answer's column, or else the turn that ends a supervised conversation."""
    answer: Message = {"role": "assistant", "content": ""}
    asked = values[family]
    if family == "messages" or _spells_messages(asked):
        messages = read_messages(as_list(asked, f"The column {column!r}"))
    else:
        messages = as_messages(asked)
    if family == "messages" and messages and messages[-1]["role"] == "assistant":
        answer = messages.pop()
    if not messages and (family == "messages" or not as_text(asked).strip() or asked == []):
        raise RowError(f"The column {column!r} holds no prompt.")
    if not is_missing(given := values.get("completion")):
        answer = (as_messages(given) or [{"role": "assistant", "content": as_text(given)}])[-1]
    return messages or as_text(asked), {key: value for key, value in answer.items() if key != "weight"}


def _spells_messages(value: Any) -> bool:
    """Whether a table's cell holds a list of messages as text."""
    if not (isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]")):
        return False
    try:
        return is_message(next(iter(as_list(value, "The prompt")), None))
    except RowError:
        return False
