"""Preference rows into tokens. Each becomes one row of exactly two sequences: chosen, then rejected."""

from collections.abc import Iterator

import numpy as np

from tuner.config.schema.data import SIDES
from tuner.data.chat.loss_mask import Marked
from tuner.data.encoder import Encoded
from tuner.data.notes import CUT_AWAY, EMPTY, SAME_SIDES, SAME_WHEN_CUT, TRUNCATED, Notes, Place, RowError
from tuner.data.readers.pairs import Pair, PairReader
from tuner.data.tokenization import Rendered, RowTokenizer


class PairTokenizer(RowTokenizer):
    reader = PairReader

    def _render(self, example: Pair, place: Place) -> list[Marked]:  # type: ignore[override]
        notes, self._notes = self._notes, Notes()  # what is noted about both sides counts as one row
        try:
            render = super()._render
            sides = [render(side, place) for side in example.sides]
        finally:
            noted, self._notes = self._notes, notes
        for name, sequences in zip(SIDES, sides, strict=True):
            if len(sequences) > 1:
                raise RowError(
                    f"The {name} side has several answers, and the chat template rewrites the earlier ones, so no one "
                    "sequence holds them. End both sides at the first answer that differs."
                )
        for kind, note in noted.items():
            notes.add(kind, place, *note.details)
        return [sequences[0] for sequences in sides] if all(sides) else []

    def _add_conversation(self, row: Rendered, encodings: Iterator[Encoded]) -> None:
        whole = [self._masked(sequence, next(encodings), with_input=False) for sequence in row.sequences]
        cut = [(tokens[: self._max_length], trained[: self._max_length]) for tokens, trained in whole]
        truncated = any(len(tokens) > self._max_length for tokens, _ in whole)
        if np.array_equal(whole[0][0], whole[1][0]):
            self._notes.add(SAME_SIDES, row.place)
        elif not all(trained.any() for _, trained in cut):
            self._notes.add(CUT_AWAY if truncated else EMPTY, row.place)
        elif np.array_equal(cut[0][0], cut[1][0]):
            self._notes.add(SAME_WHEN_CUT, row.place)
        else:
            self._add_row(row, cut)
            if truncated:
                self._notes.add(TRUNCATED, row.place)
