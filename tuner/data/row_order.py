"""Which rows each step trains. That follows from the data, the seed and the global batch, and never from the layout."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tuner.config.data_checks import shown_key
from tuner.config.schema import Config
from tuner.data.images.grouping import together
from tuner.data.splits import Split
from tuner.errors import UserError

_RUNS = 1  # sets the shuffle of runs of rows apart from that of the rows
MAX_REPEATED_ROWS = 50_000_000  # in an epoch, whose order takes about 30 bytes a row to draw


class Position(NamedTuple):
    epoch: int  # from 1
    rows: int  # of that epoch, already trained
    steps: int  # likewise


BEGINNING = Position(1, 0, 0)


def position_in(fingerprint: str, saved: Mapping[str, Any]) -> Position | None:
    """A checkpoint's position, unless it was saved with other rows than those that have this fingerprint."""
    return Position(saved["epoch"], saved["rows"], saved["steps"]) if saved["data"] == fingerprint else None


def rows_drawn(cfg: Config, split: Split) -> list[int]:
    """How many rows an epoch takes from each training set, by its weight."""
    draws = [max(1, round(each.weight * len(each))) for each in split.selections]
    repeats = [max(0, drawn - len(each)) for drawn, each in zip(draws, split.selections, strict=True)]
    if sum(repeats) > MAX_REPEATED_ROWS:
        heaviest = f"dataset.{repeats.index(max(repeats))}"
        raise UserError(
            f"{cfg.describe(f'{heaviest}.weight')}, so an epoch would repeat {sum(repeats):,} rows, and the limit is "
            f"{MAX_REPEATED_ROWS:,}.\nLower {shown_key(cfg, heaviest)}.weight, and raise epochs to train for longer."
        )
    return draws


class RowOrder:
    """Steps are counted from 1. With `grpo.iterations`, that many steps in a row have the same rows."""

    def __init__(self, split: Split, cfg: Config, rows_per_step: int) -> None:
        self._split, self._cfg, self.rows_per_step = split, cfg, rows_per_step
        self._iterations = cfg.grpo.iterations if cfg.grpo else 1
        self._draws = rows_drawn(cfg, split)
        self._epoch_rows = sum(self._draws)
        self._cached_order: tuple[int, np.ndarray] | None = None
        self.start_at(0, BEGINNING)

    def start_at(self, step: int, position: Position) -> None:
        """Go on after `step` from a position, whatever the batch size was before."""
        self._first_step, self._first = step, position
        later_epochs = self._cfg.epochs - position.epoch
        left = self._steps_left(position) + later_epochs * self._steps_left(Position(0, 0, 0))
        total = step + (left if later_epochs >= 0 else 0)
        self.total_steps = min(total, self._cfg.max_steps or total)

    def _steps_left(self, position: Position) -> int:
        """In that epoch. Its last step may be short."""
        drops = self._cfg.drop_last and self._epoch_rows >= self.rows_per_step
        batches = (math.floor if drops else math.ceil)((self._epoch_rows - position.rows) / self.rows_per_step)
        steps = self._iterations_left(position) + batches * self._iterations
        if self._cfg.max_steps_per_epoch is not None:
            steps = min(steps, self._cfg.max_steps_per_epoch - position.steps)
        return max(steps, 0)

    def _iterations_left(self, position: Position) -> int:
        """On the last of the rows that the position counts as trained."""
        return -position.steps % self._iterations

    def iteration(self, step: int) -> int:
        """How many steps before this one have had its rows."""
        return (self.position_after(step).steps - 1) % self._iterations

    def epochs_before(self, step: int) -> float:
        """How far the run has got when that step begins, such as 1.5 in the middle of the second epoch."""
        after, first = self._span(step)
        return after.epoch - 1 + first / self._epoch_rows

    def _span(self, step: int) -> tuple[Position, int]:
        """The position after a step, and the first of that epoch's rows that the step trains."""
        if step < 1:
            raise ValueError(f"step is {step}, but steps are counted from 1")
        start, steps = self._first, step - self._first_step
        if steps < 1:  # before a resume: as an unbroken run with these settings would have had it
            start, steps = BEGINNING, step
        if steps > self._steps_left(start):
            epochs, steps = divmod(steps - self._steps_left(start) - 1, self._steps_left(Position(0, 0, 0)))
            start, steps = Position(start.epoch + epochs + 1, 0, 0), steps + 1
        if (batches := math.ceil((steps - self._iterations_left(start)) / self._iterations)) == 0:
            first = start.rows - (start.rows % self.rows_per_step or self.rows_per_step)
            return start._replace(steps=start.steps + steps), first
        first = start.rows + (batches - 1) * self.rows_per_step
        return Position(start.epoch, min(first + self.rows_per_step, self._epoch_rows), start.steps + steps), first

    def position_after(self, step: int) -> Position:
        return self._first if step == self._first_step else self._span(step)[0]

    def rows_of(self, step: int) -> list[int]:
        """The ids of a step's rows, on all ranks."""
        after, first = self._span(step)
        if self._cached_order is None or self._cached_order[0] != after.epoch:
            self._cached_order = after.epoch, self._order(after.epoch)
        return self._cached_order[1][first : after.rows].tolist()

    def _order(self, epoch: int) -> np.ndarray:
        order = self._permutation(self._epoch_rows, epoch)
        drawn = []
        for index, (selection, draws) in enumerate(zip(self._split.selections, self._draws, strict=True)):
            size = len(selection)
            passes, extra = divmod(draws, size)
            rows = np.tile(np.arange(size, dtype=np.uint32), passes)
            if extra:  # a weight's fraction takes the next rows each epoch, so that all have their turn
                turn = (np.arange(extra) + (epoch - 1) * extra) % size
                rows = np.concatenate([rows, np.sort(self._permutation(size, 0, index)[turn])])
            drawn.append(int(self._split.starts[index]) + rows)
        shuffled, most = np.concatenate(drawn)[order], self._cfg.vision.rows_together
        if not (self._split.image_store and self._cfg.shuffle and most > 1):
            return shuffled
        return together(shuffled, self._split.first_images, most, lambda size: self._permutation(size, epoch, _RUNS))

    def _permutation(self, size: int, *purpose: int) -> np.ndarray:
        if not self._cfg.shuffle:
            return np.arange(size, dtype=np.uint32)
        # numpy promises the same raw bits in every version, but not the same `permutation`.
        return np.argsort(np.random.PCG64([self._cfg.seed, *purpose]).random_raw(size), kind="stable").astype(np.uint32)
