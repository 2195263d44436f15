"""Text that spells a special token, tokenised as the ordinary text that it is.

Such text is escaped: its first character is replaced by a stand-in, so that no offset moves. To encode it, the two
spellings are swapped, and the result goes to a copy of the tokenizer that knows the token only by the escaped one.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import tokenizers

from tuner.data.encoder import Encoded, Encoder

# Cuneiform signs: no row has one just before the rest of a token's name, and no quoting or normaliser changes them.
_STAND_INS = range(0x12000, 0x12399)


def _escaped(token: str) -> str:
    return chr(_STAND_INS[ord(token[0]) % len(_STAND_INS)]) + token[1:]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these texts that fits."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Escaper:
    """For some of a tokenizer's added tokens."""

    def __init__(self, backend: tokenizers.Tokenizer, tokens: Iterable[str]) -> None:
        self._backend = backend
        self._names = {token: _escaped(token) for token in tokens}
        self._swapped = self._names | {escaped: token for token, escaped in self._names.items()}
        self.tokens = frozenset(self._names)
        self.spelt = any_of(self._names)
        self._escaped, self._either = any_of(self._names.values()), any_of(self._swapped)

    def escape(self, value: Any) -> Any:
        """A copy of a text, or of lists and objects that hold texts, in which none of the tokens is spelt."""
        if isinstance(value, str):
            return self.spelt.sub(self._swap, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(inner) for inner in value]
        return value

    def encode(self, texts: list[str], encode_others: Callable[[list[str]], list[Encoded]]) -> list[Encoded]:
        """`encode_others` gets the texts in which nothing is escaped."""
        has_escapes = [not text.isascii() and self._escaped.search(text) is not None for text in texts]
        if not any(has_escapes):
            return encode_others(texts)
        pairs = list(zip(texts, has_escapes, strict=True))
        own = iter(self._encoder([self._either.sub(self._swap, text) for text, escaped in pairs if escaped]))
        others = iter(encode_others([text for text, escaped in pairs if not escaped]))
        return [next(own if escaped else others) for escaped in has_escapes]

    def _swap(self, match: re.Match[str]) -> str:
        return self._swapped[match[0]]

    @cached_property
    def _encoder(self) -> Encoder:
        """The tokens keep their ids. They are renamed in the model too, which could otherwise build one from pieces."""
        stored, names = json.loads(self._backend.to_str()), self._names
        stored["post_processor"] = None
        for token in stored["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        model = stored["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): index for piece, index in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if self.tokens.isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        return Encoder(tokenizers.Tokenizer.from_str(json.dumps(stored)))
