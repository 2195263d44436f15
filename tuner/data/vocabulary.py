"""Which tokens a model needs embeddings for, and whether another model reads the same tokens."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import tokenizers

from tuner.config.saved_adapter import SavedAdapter
from tuner.config.schema.transforms import LoraConfig
from tuner.data.corpus import Corpus
from tuner.data.notes import RowError
from tuner.data.tokenizer import Tokenizer

_TOKENS_AT_A_TIME = 1 << 22


def needed_vocab_size(
    lora: LoraConfig | None, tokenizer: Tokenizer, embedded: int, corpora: Iterable[Corpus] = ()
) -> int:
    """How many of the tokenizer's ids a model with `embedded` embeddings must have.

    Some tokenizers list more tokens than their model has. Only those that something uses make the model grow: the
    rows, the chat template, an adapter, or the config that adds them.
    """
    if tokenizer.vocab_size <= embedded:
        return tokenizer.vocab_size
    in_rows = [int(corpus.tokens.max()) for corpus in corpora]
    used: list[int | None] = [*(in_rows or _template_tokens(tokenizer))]
    used += [tokenizer.backend.token_to_id(token) for token in tokenizer.requested]
    used += _lora_tokens(lora)
    return min(tokenizer.vocab_size, max([embedded, *(token + 1 for token in used if token is not None)]))


def _template_tokens(tokenizer: Tokenizer) -> list[int]:
    """Those that the template writes around a plain exchange, and that open a text."""
    tokens = list(tokenizer.opening)
    if "default" in tokenizer.templates:
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        with suppress(RowError):
            tokens += tokenizer.encode([tokenizer.chat().prompt(turns, [])])[0].tokens.tolist()
    return tokens


def _lora_tokens(lora: LoraConfig | None) -> list[int]:
    """Those whose rows the config trains, or the adapter that it names holds."""
    if lora is None:
        return []
    tokens = [] if lora.tokens == "auto" else list(lora.tokens)
    if lora.adapter is not None:
        held = SavedAdapter(lora).settings.get("trainable_token_indices") or []
        tokens += held if isinstance(held, list) else [token for ids in held.values() for token in ids]
    return tokens


def differing_ids(ours: tokenizers.Tokenizer, theirs: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that stand for different tokens: of ordinary ones, and of those that were added on both sides."""
    spellings, ordinary = [], set()
    for tokenizer in (ours, theirs):
        spellings.append({index: token for token, index in tokenizer.get_vocab().items()})
        ordinary |= spellings[-1].keys() - tokenizer.get_added_tokens_decoder().keys()
    differing = {index for index, _ in spellings[0].items() ^ spellings[1].items()}
    return sorted(differing & ordinary), sorted(differing - ordinary)


def first_in_use(ids: list[int], corpora: Iterable[Corpus]) -> int | None:
    """One of these ids that the rows hold, if any."""
    for corpus in corpora if ids else ():
        for start in range(0, len(corpus.tokens), _TOKENS_AT_A_TIME):
            tokens = corpus.tokens[start : start + _TOKENS_AT_A_TIME]
            if len(found := tokens[np.isin(tokens, ids)]):
                return int(found[0])
    return None
