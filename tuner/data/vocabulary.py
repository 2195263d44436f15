"""Whether another model reads the same tokens."""

from collections.abc import Iterable

import numpy as np
import tokenizers

from tuner.data.corpus import Corpus

_TOKENS_AT_A_TIME = 1 << 22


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
