"""Texts into tokens and the characters that each holds, exactly as the tokenizer would give them.

The tokenizers library spends most of its time on cutting a text into words, and little on the words themselves. Where
we can prove that it cuts, we cut first, and ask it only about the pieces that we have not met.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from itertools import chain, count, islice, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import tokenizers

TOKEN = np.dtype("<i4")
_TOKENS_KEPT = 1_000_000  # of the pieces that were met: some tens of MiB
_OFTEN = 8  # in one batch

# Each piece ends where letters or digits give way to another kind of ASCII character, or where a space follows a word.
_PIECE = re.compile(r"[\n -/:-@]{0,8}+(?:[A-Za-z]++|[0-9]++)(?![^\n -~])|.*?\S(?= )|.+", re.DOTALL)
# No match of these spans such a place. None looks behind, and they look ahead only from white space, so a piece alone
# is cut as it is within its text. The same holds for GPT-2's, which is built into ByteLevel.
_WORD_PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")  # Llama 3's and Qwen's
]


class Offsets(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> int: ...


class Encoded(NamedTuple):
    """Token `i` holds some or all of `text[starts[i] : ends[i]]`."""

    tokens: np.ndarray
    starts: Offsets
    ends: Offsets


class Encoder:
    """The plain way, for any tokenizer. It must have no post-processor, which would trim the offsets."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def __call__(self, texts: list[str]) -> list[Encoded]:
        return [
            Encoded(np.array(encoding.ids, TOKEN), _AskedOffsets(encoding, 0), _AskedOffsets(encoding, 1))
            for encoding in self._backend.encode_batch(texts, add_special_tokens=False)
        ]


class _AskedOffsets:
    """A search needs a few offsets, and asking for those is far cheaper than a copy of all."""

    def __init__(self, encoding: Any, side: int) -> None:
        self._encoding, self._side = encoding, side

    def __len__(self) -> int:
        return len(self._encoding)

    def __getitem__(self, index: int) -> int:
        return self._encoding.token_to_chars(index)[self._side]


class PieceEncoder(Encoder):
    """For byte-level BPE, where a token's name has a character for each byte that it holds."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__(backend)
        added = sorted((token.content for token in backend.get_added_tokens_decoder().values()), key=len, reverse=True)
        self._added = set(added)
        self._cut_at_added = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})").split
        self._normalizes = backend.normalizer is not None
        self._widths = np.zeros(0, int)  # how many bytes each token holds, for those that were met
        self._forget()

    def _forget(self) -> None:
        # Pieces are numbered as they are met. Piece `n` is `_tokens[_bounds[n] : _bounds[n + 1]]`.
        self._numbers: defaultdict[str, int] = defaultdict(count().__next__)
        self._tokens, self._bounds = np.zeros(0, TOKEN), np.zeros(1, int)

    def __call__(self, texts: list[str]) -> list[Encoded]:
        if len(self._tokens) > _TOKENS_KEPT:
            self._forget()
        numbers, text_bounds = self._cut(texts)
        self._learn_new_pieces()
        lengths = self._bounds[numbers + 1] - self._bounds[numbers]
        before = _running_total(lengths)
        tokens = self._tokens[np.repeat(self._bounds[numbers] - before[:-1], lengths) + np.arange(before[-1])]
        places = _running_total(self._widths[tokens])
        located = [
            _locate(text, tokens[first:stop], places[first : stop + 1] - places[first])
            for text, (first, stop) in zip(texts, pairwise(before[text_bounds].tolist()), strict=True)
        ]
        rest = iter(super().__call__([text for text, each in zip(texts, located, strict=True) if each is None]))
        return [each or next(rest) for each in located]

    def _cut(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """The numbers of all the texts' pieces, and where each text's begin."""
        # The normalizer leaves alone a text that is in NFC, and every part of one. Other texts get no pieces.
        split = [
            [] if self._normalizes and not unicodedata.is_normalized("NFC", text) else self._cut_at_added(text)
            for text in texts
        ]
        repeated = (part for part, times in Counter(chain.from_iterable(split)).items() if times > _OFTEN)
        whole = self._added.union(repeated)  # such as a system prompt
        numbers: list[int] = []
        bounds, number_of = [0], self._numbers.__getitem__
        for parts in split:
            for part in parts:
                if part in whole:
                    numbers.append(number_of(part))
                else:
                    numbers += map(number_of, _PIECE.findall(part))
            bounds.append(len(numbers))
        return np.fromiter(numbers, int, len(numbers)), bounds

    def _learn_new_pieces(self) -> None:
        new = list(islice(self._numbers, len(self._bounds) - 1, None))
        found = [encoding.ids for encoding in self._backend.encode_batch_fast(new, add_special_tokens=False)]
        tokens = np.fromiter(chain.from_iterable(found), TOKEN)
        self._bounds = np.append(self._bounds, len(self._tokens) + np.fromiter(map(len, found), int).cumsum())
        self._tokens = np.append(self._tokens, tokens)
        self._widths = np.pad(self._widths, (0, max(0, tokens.max(initial=0) + 1 - len(self._widths))))
        for token in set(tokens[self._widths[tokens] == 0].tolist()):
            self._widths[token] = len(self._backend.id_to_token(token) or "")


def _running_total(values: np.ndarray) -> np.ndarray:
    return np.append(0, values.cumsum())


def _locate(text: str, tokens: np.ndarray, places: np.ndarray) -> Encoded | None:
    """`places` are the tokens' bounds in bytes. None where they miss some, as when the vocabulary lacks a byte."""
    data = text.encode()
    if places[-1] != len(data):
        return None
    if len(data) == len(text):
        return Encoded(tokens, places.data[:-1], places.data[1:])
    characters = ((np.frombuffer(data, np.uint8) & 0xC0) != 0x80).cumsum()  # begun, up to and with each byte
    return Encoded(tokens, (characters[places[:-1]] - 1).data, characters[places[1:] - 1].data)


def choose_encoder(backend: tokenizers.Tokenizer) -> Encoder:
    model, added = backend.model, backend.get_added_tokens_decoder().values()
    by_pieces = (
        isinstance(model, tokenizers.models.BPE)
        and not (model.dropout or model.unk_token or model.byte_fallback)
        and not (model.continuing_subword_prefix or model.end_of_word_suffix)
        and isinstance(backend.normalizer, tokenizers.normalizers.NFC | None)
        and _cuts_as_we_do(backend.pre_tokenizer)
        and all(token.content.isascii() and not (token.lstrip or token.rstrip or token.single_word) for token in added)
        and len({token.normalized for token in added}) < 2  # the two kinds are found in separate passes
    )
    return PieceEncoder(backend) if by_pieces else Encoder(backend)


def _cuts_as_we_do(pre_tokenizer: Any) -> bool:
    stored = json.loads(pre_tokenizer.__getstate__()) if pre_tokenizer else {}
    match stored.get("pretokenizers", [stored]):
        case [*before, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return all(step["type"] == "Digits" for step in before)
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
            {"type": "ByteLevel", "add_prefix_space": False},
        ]:
            return pattern in _WORD_PATTERNS
    return False
