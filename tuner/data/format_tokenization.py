"""Rows into tokens by a fixed format (`tokenizer.format`), in place of the chat template."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from tuner.data.chat.fixed_formats import BOS, EOS, FORMATS, Format, Part, Turn, with_tags
from tuner.data.encoder import TOKEN
from tuner.data.notes import EMPTY, TRUNCATED, Place, RowError
from tuner.data.pair_tokenization import PairTokenizer
from tuner.data.readers.examples import Example
from tuner.data.readers.identity import is_trained
from tuner.data.tokenization import Rendered, RowTokenizer, check_characters

_ROLES = ("system", "user", "assistant")
_NEVER_SPELT = (BOS, EOS, "unk_token")
Tokens = tuple[np.ndarray, np.ndarray]  # ids, and which of them are trained


class Parts(NamedTuple):
    text: str
    parts: list[Part]


class FormatRowTokenizer(RowTokenizer):
    @cached_property
    def _format(self) -> Format:
        return FORMATS[self._section.cfg.tokenizer.format or ""]

    def _render(self, example: Example, place: Place) -> list[Any]:
        if example.text is not None:
            opening, end = self._format.around_text
            parts = [Part(opening, False, is_token=True)] if opening else []
            parts.append(Part(example.text, True, starts_word=True))
            if self._section.keys.add_end_token:
                parts.append(Part(end, True, is_token=True))
            if not example.text.strip():
                return []
        elif any(map(is_trained, example.messages)):
            parts = list(self._format.parts(with_tags(self._turns(example), self._section.cfg.tokenizer.role_tags)))
        else:
            return []
        text = "".join(part.text for part in parts if not part.is_token)
        check_characters(text)
        written = example.text or "\n".join(message["content"] for message in example.messages)
        if self._format.reads_markers and (spelt := self._special.search(written)):
            self._notes.add("special_token", place, spelt[0])
        return [Parts(text, parts)]

    def _turns(self, example: Example) -> list[Turn]:
        keys, turns = self._section.keys, []
        for message in example.messages:
            role = message["role"]
            lost = "tools" if example.tools or "tool_calls" in message else role not in _ROLES and f"the role {role}"
            lost = "images" if message.get("images") else lost
            if lost or "reasoning_content" in message:
                raise RowError(
                    f"{self._section.cfg.describe('tokenizer.format')}, which has no place for {lost or 'reasoning'}. "
                    "Set tokenizer.format=null to use the model's chat template"
                    + ("." if lost else ", or KEY.drop_reasoning=true.")
                )
            is_input = role == "user" or (role == "system" and keys.system_prompt is None)
            turns.append(Turn(role, [message["content"]], keys.train_on_input if is_input else is_trained(message)))
        return turns

    def _id(self, name: str) -> int | None:
        """None for the token that begins a text, where the tokenizer has none."""
        if name == EOS:
            return self._tokenizer.end_of_text()
        return self._tokenizer.backend.token_to_id(self._tokenizer.special_tokens.get(BOS, "") if name == BOS else name)

    def _text_backend(self) -> tokenizers.Tokenizer:
        """A copy in which the tokens that the format does not read in text are spelt out like any other word."""
        stored = json.loads(self._tokenizer.backend.to_str())
        named = {self._tokenizer.special_tokens.get(name) for name in _NEVER_SPELT} - set(self._format.markers)
        for token in stored["added_tokens"]:
            is_read = self._format.reads_markers and token["content"] not in named
            token["special"] = not (is_read or token["content"] in self._section.cfg.tokenizer.add_tokens)
        backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
        backend.encode_special_tokens = True
        return backend

    def _encoder(self) -> Callable[[list[Any]], list[Any]]:
        backend = self._text_backend()
        # SentencePiece puts a space before every text. After a newline, which is cut off again, we decide that.
        newline = backend.encode("\n", add_special_tokens=False).ids
        lead, skipped = ("\n", len(newline)) if len(newline) > 1 else ("", 0)

        def spelt(part: Part) -> str:
            space = " " if lead and part.starts_word and part.text else ""
            return lead + space + part.text

        def encode(sequences: list[Parts]) -> list[Tokens]:
            texts = list({spelt(part) for sequence in sequences for part in sequence.parts if not part.is_token})
            found = backend.encode_batch_fast(texts, add_special_tokens=False)
            ids = {text: encoding.ids[skipped:] for text, encoding in zip(texts, found, strict=True)}
            return [joined(sequence.parts, ids) for sequence in sequences]

        def joined(parts: list[Part], ids: dict[str, list[int]]) -> Tokens:
            runs = [[self._id(part.text)] if part.is_token else ids[spelt(part)] for part in parts]
            runs = [[] if run == [None] else run for run in runs]
            trained = np.repeat([part.trained for part in parts], [len(run) for run in runs])
            trained[:1] = False  # nothing comes before it to predict it
            return np.array([token for run in runs for token in run], TOKEN), trained

        return encode

    def _masked(self, sequence: Any, encoding: Any, with_input: bool) -> Tokens:
        tokens, trained = encoding
        if len(tokens) > self._max_length and self._format.cut_end:
            tokens[self._max_length - 1] = self._id(self._format.cut_end)
            trained[self._max_length - 1] &= self._format.trains_cut_end
        self._turn_ends[self._id(self._format.turn_end) or 0] += 1
        return tokens, trained

    def _add_text(self, row: Rendered, encodings: Iterator[Any]) -> None:
        """A document is one row, and a long one is cut."""
        tokens, trained = next(encodings)
        limit = self._max_length - 1
        self._text_ends[self._id(self._format.around_text[1]) or 0] += 1
        if not trained[:limit].any():
            self._notes.add(EMPTY, row.place)
            return
        self._add_row(row, [(tokens[:limit], trained[:limit])])
        if len(tokens) > limit:
            self._notes.add(TRUNCATED, row.place)


class FormatPairTokenizer(PairTokenizer, FormatRowTokenizer):  # type: ignore[misc]
    pass
