"""What KTO estimates its baseline from: each prompt of a step, followed by the answer of the row before it."""

from collections.abc import Sequence

import numpy as np

from tuner.core.batch import Batch, Row
from tuner.data.batcher import Batcher
from tuner.data.splits import Split


class MismatchedRows:
    """The step's order is the same on every layout, and so are these. A row's id is its index in the step."""

    def __init__(self, split: Split, rows: Sequence[int], max_length: int) -> None:
        self._split, self.max_length = split, max_length
        self.prompts = np.asarray(rows)  # by their ids in the split
        self.answers = np.roll(self.prompts, 1)

    def deal(self, batcher: Batcher, indices: Sequence[int]) -> list[Batch]:
        """This rank's share of those at these indices."""
        rows = [self._row(index) for index in indices]
        return batcher.deal([len(row.sequences[0].tokens) for row in rows], rows.__getitem__)

    def describe(self, indices: Sequence[int]) -> str:
        """Where their prompts come from."""
        return self._split.describe(self.prompts[list(indices)].tolist())

    def _row(self, index: int) -> Row:
        (asked,), (answered,) = (self._split.row(int(ids[index])).sequences for ids in (self.prompts, self.answers))
        end, start = asked.loss_mask.argmax(), answered.loss_mask.argmax()
        tokens = np.concatenate([asked.tokens[:end], answered.tokens[start:]])[: self.max_length]
        loss_mask = np.concatenate([asked.loss_mask[:end], answered.loss_mask[start:]])[: self.max_length]
        images = [span for span in asked.images if span.stop <= end]
        return Row(index, [asked._replace(tokens=tokens, loss_mask=loss_mask, images=images)])
