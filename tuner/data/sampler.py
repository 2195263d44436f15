"""The steps of a run over fixed rows, as this rank's micro-batches. Every rank works them out alone."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import update_wrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuner.config.batches import DEFAULT_ROWS, rows_per_step
from tuner.config.schema import Config
from tuner.config.schema.data import LABEL
from tuner.core.batch import Batch
from tuner.core.images import Picture
from tuner.core.ranks import rank
from tuner.core.seam import Seam, combined
from tuner.data.batcher import Batcher
from tuner.data.images.grouping import runs_of
from tuner.data.notes import counted
from tuner.data.preparation import Data
from tuner.data.row_order import BEGINNING, RowOrder, position_in
from tuner.data.splits import Split

log = logging.getLogger("tuner")


class Sampler:
    """Chooses each step's rows, and cuts this rank's share of them into micro-batches.

    A step's rows follow from the data, the seed and the global batch size, and never from the layout.

    Args:
        data: From `prepare_data` or `prepare_pairs`.
        cfg: The config, for the batch sizes, the order of rows and the length of the run.
        dp_rank: `mesh.dp_rank`. It is not the global rank: the ranks of one TP, CP or pipeline group need the same
            rows.
        dp_size: `mesh.dp_size`.
    """

    def __init__(self, data: Data, cfg: Config, *, dp_rank: int, dp_size: int) -> None:
        self.data = data
        self.batcher = Batcher(cfg, data.architecture, dp_rank=dp_rank, dp_size=dp_size)
        self.columns: dict[str, Callable[[Split, Batch], Tensor]] = {}  # each makes a column of every batch
        self.step_values: dict[str, Callable[[Split, Sequence[int]], float]] = {}  # each from all of a step's rows
        if data.row_kind == "labelled":
            self.columns[LABEL] = lambda split, batch: torch.from_numpy(split.labels[list(batch.row_ids)])
        self.rows_per_step = rows_per_step(cfg, dp_size)
        self._rows_together = cfg.vision.rows_together
        self._split = data.splits["train"]
        self._order = RowOrder(self._split, cfg, self.rows_per_step)
        self.total_steps = self._order.total_steps
        if cfg.max_steps is not None and self.total_steps < cfg.max_steps and rank() == 0:
            log.warning(
                "%s, but the rows give %s in %s. Raise epochs to train for longer.",
                *(cfg.describe("max_steps"), counted(self.total_steps, "step"), counted(cfg.epochs, "epoch")),
            )

    def __new__(cls, *args: Any, **kwargs: Any) -> "Sampler":
        return super().__new__(combined(SAMPLER_CLASS.current, cls))

    update_wrapper(__new__, __init__, assigned=())  # the class shows that signature; a subclass may have another

    def micro_batches(self, step: int) -> list[Batch]:
        """This rank's share of a step, counted from 1. It is empty when the step has fewer rows than ranks."""
        batches = self.deal(self._split, self.rows_of(step))
        if self._split.image_store:  # so that the next step's first images are decoded during this one
            coming = self._dealt(self._split, self.rows_of(step + 1)) if step < self.total_steps else []
            self._split.image_store.expect(_pictures(batches + coming))
        return batches

    def epoch(self, step: int) -> int:
        """The epoch that a step belongs to, counted from 1."""
        return self._order.position_after(step).epoch

    def describe_rows(self, step: int) -> str:
        """The files and lines of a step's rows, on all ranks."""
        return self._split.describe(self.rows_of(step))

    def held_out(self, name: str) -> Iterator[list[Batch]]:
        """The whole of "val" or "test", as this rank's micro-batches. Every rank gets the same number of lists."""
        for rows in self.held_out_rows(name):
            yield self.deal(self.data.splits[name], rows)

    def held_out_rows(self, name: str) -> list[range]:
        """The ids of the rows that are scored together, on all ranks."""
        count, size = len(self.data.splits[name]), max(self.rows_per_step, DEFAULT_ROWS)
        if self.data.row_kind != "labelled":  # KTO's baseline depends on a row's company, which no layout may change
            size = max(size, self.batcher.dp_size)
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def position(self, step: int) -> dict[str, Any]:
        """The place in the data after that many steps."""
        return {**self._order.position_after(step)._asdict(), "data": self.data.fingerprint["train"]}

    def resume(self, step: int, position: Mapping[str, Any]) -> None:
        """Continue after `step` from a saved position, whatever the batch size was then. Other rows start afresh."""
        start = position_in(self.data.fingerprint["train"], position)
        if start is None and rank() == 0:
            log.info("The training rows differ from the checkpoint's, so they start from their first epoch.")
        self._order.start_at(step, start or BEGINNING)
        self.total_steps = self._order.total_steps

    def rows_of(self, step: int) -> list[int]:
        """The ids of a step's rows, on all ranks."""
        return self._order.rows_of(step)

    def deal(self, split: Split, rows: Sequence[int]) -> list[Batch]:
        """This rank's share of those rows."""
        batches = self._dealt(split, rows)
        if split.image_store:
            split.image_store.expect(_pictures(batches))
        step_values = {name: make(split, rows) for name, make in self.step_values.items()}
        return [
            replace(
                batch,
                columns={name: make(split, batch) for name, make in self.columns.items()},
                step_values=step_values,
            )
            for batch in batches
        ]

    def _dealt(self, split: Split, rows: Sequence[int]) -> list[Batch]:
        together: list[list[int]] = []
        if split.image_store and len(rows):
            runs = runs_of(split.first_images[list(rows)], self._rows_together)
            together = [np.flatnonzero(runs == run).tolist() for run in range(runs.max() + 1)]
        return self.batcher.deal([split.length(row) for row in rows], lambda index: split.row(rows[index]), together)

    def estimate_tokens(self) -> int:
        """Of the whole run, from its first step's."""
        return self.total_steps * sum(map(self._split.length, self.rows_of(1)))


def _pictures(batches: Sequence[Batch]) -> Iterator[Picture]:
    return (span.picture for batch in batches for span in batch.images)


SAMPLER_CLASS: Seam[type[Sampler]] = Seam(Sampler)
