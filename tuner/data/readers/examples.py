"""A row of any shape into one example: a conversation, a document of plain text, or tokens."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tuner.config.schema.data import RowsConfig
from tuner.data.notes import Notes, Place, RowError, excerpt
from tuner.data.readers.api_rows import from_api_row
from tuner.data.readers.columns import Columns, RowFormat, pasted, plain_name
from tuner.data.readers.content_blocks import is_typed_blocks
from tuner.data.readers.identity import (
    Identity,
    TurnIdentity,
    content_of,
    group_of,
    hash_prompt,
    hash_text,
    is_trained,
    prompt_and_turns,
)
from tuner.data.readers.image_rows import PLACEHOLDER, ImageRows, RowImages, images_in, refuse_images
from tuner.data.readers.messages import Message, read_messages, read_system, read_tools
from tuner.data.readers.roles import is_message
from tuner.data.readers.tokenized_rows import TokenDocument, prompt_and_answer, read_documents
from tuner.data.readers.unread_columns import maps_the_answer, refuse_bad_answer, refuse_media
from tuner.data.readers.values import as_list, as_text, is_missing

_EXCHANGE = ("prompt", "completion")
_NO_IMAGES = RowImages()
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")

# Stanford Alpaca's prompt, to the byte.
_ALPACA = (
    "Below is an instruction that describes a task{paired}. Write a response that appropriately completes the request."
    "\n\n### Instruction:\n{instruction}\n\n{input}### Response:\n"
)


class Example(NamedTuple):
    identity: Identity
    shape: RowFormat
    text: str | None  # None for a conversation, and for tokens
    messages: list[Message]
    tools: list[dict[str, Any]]
    turns: list[TurnIdentity]  # its other answers, in order
    documents: Sequence[TokenDocument] = ()  # of a row that is already tokenised
    desirable: bool | None = None  # its label, if it is read for KTO
    # Of a row that is read as a prompt. Its last message is the expected answer, which is empty if it has none.
    columns: dict[str, Any] | None = None  # all but the prompt's own
    asks_in_text: bool = False  # and not in messages

    @property
    def has_target(self) -> bool:
        if self.columns is not None:  # a prompt needs no answer
            return True
        is_tokenized = any(document.loss_mask[1:].any() for document in self.documents)
        return bool(self.text) or is_tokenized or any(map(is_trained, self.messages))


def as_object(row: Any, keys: RowsConfig, such_as: str) -> dict[str, Any]:
    """A row with named columns, from a bare list of messages or an API's request too. Raises RowError."""
    if isinstance(row, RowError):
        raise row
    if isinstance(row, list) and row and is_message(row[0]):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise RowError(f"The row is {excerpt(row)}, not an object such as {such_as}.")
    return from_api_row(row, keys)


class ExampleReader:
    def __init__(
        self,
        keys: RowsConfig,
        group_by: str | None,
        notes: Notes,
        reads_answers: bool = True,
        images: ImageRows | None = None,
    ) -> None:
        """Without `images`, as for a model that has no vision tower, a row with one is refused."""
        self._images = images
        self._reads_answers = reads_answers
        self._keys = keys
        self._group_by = group_by
        self._notes = notes
        self._columns = Columns(keys, group_by)

    def read(self, place: Place, row: Any, images: RowImages | None = None) -> Example:
        """`images` are those of the row's columns, if the caller has already taken them out."""
        row = as_object(row, self._keys, '{"prompt": ..., "completion": ...}')
        if images is None:
            images = self._images.in_columns(row) if self._images else _NO_IMAGES
        others = images.without(row)
        caption = self._images.caption_shape(others) if self._images and images.values else None
        shape = caption or self._columns.shape(others)
        if shape.unused:
            refuse_media(row, shape, self._keys, has_tower=self._images is not None)
            if self._reads_answers:
                refuse_bad_answer(row, shape, self._keys)
            self._notes.add("unused_columns", place, *(excerpt(name, 40) for name in shape.unused))
        values = {part: row[column] for part, column in shape.columns.items()}
        if caption:
            values["prompt"] = PLACEHOLDER * len(images.values)
        if images.values and shape.family in ("text", "tokenized"):
            raise RowError(
                f"The row has an image in {images.columns[0]!r}, but is not a conversation. Give it a prompt and an "
                "answer, or leave the image out with KEY.columns."
            )
        if shape.family == "tokenized":
            return self._tokenized(values, row, shape)
        if self._keys.prompt_style:
            values = in_alpaca_style(values)
        if shape.family == "text":
            return self._document(values["text"], row, shape)

        if shape.family == "messages":
            messages = read_messages(as_list(values["messages"], f"The column {shape.columns['messages']!r}"))
        else:
            messages = _exchange(values, shape)
            if isinstance(answer := values["completion"], dict | list) and not _as_turns(answer, "assistant"):
                self._check_one_answer(shape)
                self._notes.add("object_answer", place)
        if (system := read_system(values["system"]) if "system" in values else "").strip():
            if not messages or messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"] != system:
                raise RowError(f"The row has a system message, and another in {shape.columns['system']!r}. Keep one.")
        tools = read_tools(values["tools"]) if "tools" in values else []
        if self._images:
            self._images.place(messages, images.values, place)
        else:
            refuse_images(messages)
        return self._conversation(messages, tools, place, row, images.added_to(shape))

    def _conversation(
        self, messages: list[Message], tools: list[dict[str, Any]], place: Place, row: dict[str, Any], shape: RowFormat
    ) -> Example:
        last = max((index for index, turn in enumerate(messages) if turn["role"] == "assistant"), default=len(messages))
        written, answer = content_of(messages[:last]), hash_text(content_of(messages[last:]).strip())
        system = self._keys.system_prompt
        group = None if self._group_by is None else group_of(row, self._group_by)
        if group is None and self._images and (shown := images_in(messages)):
            group = shown[0].number  # all questions about it stay on one side
        replaces = system is not None and last and messages[0]["role"] == "system" and messages[0]["content"] != system
        if group is None and replaces:  # the model never sees the row's own system message
            group = hash_prompt(content_of(messages[1:last]))
        self._apply_settings(messages, place)
        # Most prompts are shown as they are written, and then one pass over the text gives both hashes.
        unchanged = system is None and not tools and not self._keys.drop_reasoning
        turns: list[TurnIdentity] = []
        if unchanged and last == 1 and len(messages) == 2:
            prompt = original = hash_prompt(written)
        else:
            prompt, turns = prompt_and_turns(messages, tools)
            same = unchanged and last < len(messages) and is_trained(messages[last])
            original = prompt if same else hash_prompt(written)
        group = original if group is None else group
        return Example(Identity(prompt, answer, group, original), shape, None, messages, tools, turns)

    def _check_one_answer(self, shape: RowFormat) -> None:
        """A list under a plural name, as SQuAD has, holds answers to choose from. It is not itself the answer."""
        column = shape.columns["completion"]
        if self._reads_answers and plain_name(column).endswith("s") and not maps_the_answer(self._keys):
            raise RowError(
                f"The column {column!r} seems to hold several answers. Choose one with KEY.transform.\n"
                f"To train it whole, as JSON: {pasted({**self._keys.column_map, 'completion': column})}"
            )

    def _document(self, value: Any, row: dict[str, Any], shape: RowFormat) -> Example:
        if self._keys.system_prompt is not None:
            raise RowError("The row is plain text, which has no place for KEY.system_prompt. Remove that key.")
        if is_missing(value) or isinstance(value, dict | list):
            raise RowError(f"The column {shape.columns['text']!r} is {excerpt(value)}, not text.")
        text = as_text(value)
        prompt = hash_prompt(text)
        group = prompt if self._group_by is None else group_of(row, self._group_by)
        return Example(Identity(prompt, hash_text(""), group, prompt), shape, text, [], [], [])

    def _tokenized(self, values: dict[str, Any], row: dict[str, Any], shape: RowFormat) -> Example:
        for name in ("system_prompt", "prompt_style", "drop_reasoning"):
            if getattr(self._keys, name):
                raise RowError(f"The row is already tokenised, so KEY.{name} cannot change it. Remove that key.")
        documents = read_documents(values, shape.columns)
        prompt, answer = map(hash_text, prompt_and_answer(documents))
        group = prompt if self._group_by is None else group_of(row, self._group_by)
        return Example(Identity(prompt, answer, group, prompt), shape, None, [], [], [], documents)

    def _apply_settings(self, messages: list[Message], place: Place) -> None:
        if self._keys.system_prompt is not None:
            if messages and messages[0]["role"] == "system":
                replaced = messages.pop(0)
                if replaced["content"] != self._keys.system_prompt:
                    self._notes.add("system_replaced", place)
            messages.insert(0, {"role": "system", "content": self._keys.system_prompt})
        if self._keys.drop_reasoning and sum(map(_drop_reasoning, messages)):
            self._notes.add("reasoning_dropped", place)
        if any(turn["role"] == "user" and _is_empty(turn) for turn in messages):
            self._notes.add("empty_prompt", place)
        empty = [turn for turn in messages if turn["role"] == "assistant" and _is_empty(turn) and "weight" not in turn]
        for turn in empty:
            turn["weight"] = 0
        if empty and any(map(is_trained, messages)):
            self._notes.add("empty_turn", place)


def in_alpaca_style(values: dict[str, Any]) -> dict[str, Any]:
    if is_missing(values.get("prompt")) or as_messages(values["prompt"]):
        raise RowError("KEY.prompt_style needs a prompt that is text, and the row has none.")
    context = as_text(values.get("input"))
    prompt = _ALPACA.format(
        paired=", paired with an input that provides further context" if context else "",
        instruction=as_text(values["prompt"]),
        input=f"### Input:\n{context}\n\n" if context else "",
    )
    return values | {"prompt": prompt, "input": None}


def _exchange(values: dict[str, Any], shape: RowFormat) -> list[Message]:
    """A prompt and its completion. Either may itself be messages; only the completion's are trained."""
    for part in _EXCHANGE:
        if is_missing(values[part]):
            raise RowError(f"The column {shape.columns[part]!r} is null.")
    # Both, because a transcript may well be the text that a prompt asks about.
    if all(isinstance(values[part], str) and _MESSAGES_AS_TEXT.match(values[part]) for part in _EXCHANGE):
        values = values | {part: as_list(values[part], f"The column {shape.columns[part]!r}") for part in _EXCHANGE}
    messages = _history(values["history"]) if "history" in values else []
    context = as_text(values.get("input"))
    if prompt := _as_turns(values["prompt"], "user"):
        if context.strip():
            raise RowError(f"The prompt is a list of messages, so {shape.columns['input']!r} has no place in it.")
        messages += [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    elif asked := "\n\n".join(text for text in (as_text(values["prompt"]), context) if text.strip()):
        messages.append({"role": "user", "content": asked})
    else:
        raise RowError(f"The column {shape.columns['prompt']!r} is empty, so the answer has no prompt.")

    completion = values["completion"]
    answer = _as_turns(completion, "assistant") or [{"role": "assistant", "content": as_text(completion)}]
    if (reasoning := as_text(values.get("reasoning"))).strip():
        answer[-1]["reasoning_content"] = reasoning
    if len(answer) > len(messages) and content_of(answer[: len(messages)]) == content_of(messages):
        answer = answer[len(messages) :]  # the completion repeats its prompt
    return messages + answer


def as_messages(value: Any) -> list[Message]:
    if isinstance(value, list) and value and is_message(value[0]):
        return read_messages(value)
    return read_messages([value]) if is_message(value) else []


def _as_turns(value: Any, role: str) -> list[Message]:
    """The messages that a column holds, or the one that its blocks make. None for text and for other JSON."""
    if isinstance(value, str):
        return []
    return read_messages([{"role": role, "content": value}]) if is_typed_blocks(value) else as_messages(value)


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges: pairs of a question and its answer."""
    try:
        pairs = as_list(value, "The history")
    except RowError as error:
        raise RowError(f"{error} If the column is not a list of earlier turns, rename it.") from None
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        roles = ("user", "assistant")
        pairs = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(pairs)


def _drop_reasoning(message: Message) -> bool:
    inline = message["role"] == "assistant" and "</think>" in message["content"]
    if inline:
        message["content"] = message["content"].rpartition("</think>")[2].lstrip()
    return message.pop("reasoning_content", None) is not None or inline


def _is_empty(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)
