"""Sequences that begin with the same tokens, which need computing only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MIN_SAVING = 1 / 32  # of the tokens; gathering the shared keys costs about as much


class Stretch(NamedTuple):
    """The positions from `start` to `stop`, as they are computed for the sequence `owner`."""

    owner: int
    start: int
    stop: int


Paths = dict[int, list[Stretch]]
"""Each sequence's stretches, in order. The last is its own, and may be empty. An owner comes before its borrowers."""


@dataclass(frozen=True)
class Sharing:
    long_from: int | None = None  # the model treats a sequence this long differently from its first token on

    def paths(self, sequences: Sequence[np.ndarray]) -> Paths | None:
        """None where too little is shared to gain by it."""
        keys = [(len(tokens) >= (self.long_from or 0), tokens.astype(">u4").tobytes()) for tokens in sequences]
        paths: Paths = {}
        before: int | None = None
        saved = 0
        # In this order, a sequence has most in common with the one before it.
        for index in sorted(range(len(sequences)), key=keys.__getitem__):
            common, path = 0, []
            if before is not None and keys[before][0] == keys[index][0]:
                common = _common_prefix_length(sequences[before], sequences[index])
                path = [s._replace(stop=min(s.stop, common)) for s in paths[before] if s.start < common]
            paths[index] = [*path, Stretch(index, common, len(sequences[index]))]
            before, saved = index, saved + common
        return paths if saved > _MIN_SAVING * sum(map(len, sequences)) else None


def unshared_paths(sequences: Sequence[np.ndarray]) -> Paths:
    return {index: [Stretch(index, 0, len(tokens))] for index, tokens in enumerate(sequences)}


def common_length(paths: Paths) -> int:
    """Of what all of two or more sequences begin with."""
    return min(path[-1].start for path in list(paths.values())[1:])


def _common_prefix_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length
