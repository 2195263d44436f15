"""KTO's rows into tokens. Each becomes one sequence, and its label is kept beside the other arrays."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tuner.data.chat.loss_mask import Marked
from tuner.data.format_tokenization import FormatRowTokenizer
from tuner.data.notes import Place, RowError
from tuner.data.readers.examples import Example
from tuner.data.readers.labels import LabelledReader
from tuner.data.tokenization import Rendered, RowTokenizer

LABELS = "labels"  # the array's name, and that of the record's count of desirable rows


class LabelledTokenizer(RowTokenizer):
    reader = LabelledReader

    @cached_property
    def _labels(self) -> bytearray:
        return bytearray()

    def write(self, folder: Path) -> dict[str, Any]:
        record = super().write(folder)
        (folder / LABELS).write_bytes(self._labels)
        return record | {LABELS: sum(self._labels)}

    def _records(self) -> Iterator[tuple[Place, Any]]:
        return self._examples.unpaired(super()._records())

    def _render(self, example: Example, place: Place) -> list[Marked]:
        sequences = super()._render(example, place)
        if len(sequences) > 1:
            raise RowError(
                "The label judges several answers, and the chat template rewrites the earlier ones, so no one sequence "
                "holds them. End the row at the answer that was judged, with the turns before it as its prompt."
            )
        return sequences

    def _add_row(self, row: Rendered, sequences: list[tuple[np.ndarray, np.ndarray]], *more: Any) -> None:
        super()._add_row(row, sequences, *more)
        self._labels.append(bool(row.desirable))


class FormatLabelledTokenizer(LabelledTokenizer, FormatRowTokenizer):
    pass
