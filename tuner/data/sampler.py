"""Which rows each step trains, and which of them are this rank's. Every rank works that out alone."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tuner.config.batches import DEFAULT_ROWS, rows_per_step
from tuner.config.schema import Config
from tuner.core.batch import Batch, Row
from tuner.core.devices import auto_micro_batch_tokens
from tuner.core.layer_spec import Feature
from tuner.core.prefixes import Sharing, Stretch, common_length
from tuner.core.ranks import rank
from tuner.data import load_balance
from tuner.data.notes import counted
from tuner.data.preparation import Data
from tuner.data.splits import Split

log = logging.getLogger("tuner")
_MICRO_BATCHES_PER_STAGE = 4  # keeps a pipeline's idle share under a fifth


class _Position(NamedTuple):
    epoch: int  # from 1
    rows: int  # of that epoch, already trained
    steps: int  # likewise


class Sampler:
    """A step's rows follow from the data, the seed and the global batch, and never from the layout.

    `dp_rank` and `dp_size` are those of the data-parallel axis: the ranks of one TP, CP or pipeline group share them.
    """

    def __init__(self, data: Data, cfg: Config, *, dp_rank: int, dp_size: int) -> None:
        if not 0 <= dp_rank < dp_size:
            raise ValueError(f"dp_rank is {dp_rank}, but must be below dp_size, {dp_size}. Is it the global rank?")
        self.data = data
        self.columns: dict[str, Callable[[Split, Batch], Tensor]] = {}  # each makes a column of every batch
        self._cfg, self._dp_rank, self._dp_size = cfg, dp_rank, dp_size
        self._split = data.splits["train"]
        self._sharing: Sharing | None = None
        if cfg.share_prefixes and data.architecture.supports(Feature.SHARED_PREFIXES):
            self._sharing = Sharing(data.architecture.long_from)
        self.rows_per_step = rows_per_step(cfg, dp_size)
        self._draws = [max(1, round(each.weight * len(each))) for each in self._split.selections]
        self._epoch_rows = sum(self._draws)
        self._cached_order: tuple[int, np.ndarray] | None = None
        self._start_at(0, _Position(1, 0, 0))
        if cfg.max_steps is not None and self.total_steps < cfg.max_steps and rank() == 0:
            log.warning(
                "%s, but the rows give %s in %s. Raise epochs to train for longer.",
                *(cfg.describe("max_steps"), counted(self.total_steps, "step"), counted(cfg.epochs, "epoch")),
            )

    def micro_batches(self, step: int) -> list[Batch]:
        """This rank's share of a step, counted from 1. It is empty when the step has fewer rows than ranks."""
        return self.deal(self._split, self.rows_of(step))

    def epoch(self, step: int) -> int:
        """The epoch that a step belongs to, counted from 1."""
        return self._after(step).epoch

    def describe_rows(self, step: int) -> str:
        """The files and lines of a step's rows, on all ranks."""
        return self._split.describe(self.rows_of(step))

    def held_out(self, name: str) -> Iterator[list[Batch]]:
        """The whole of "val" or "test", as this rank's micro-batches. Every rank gets the same number of lists."""
        for rows in self.held_out_rows(name):
            yield self.deal(self.data.splits[name], rows)

    def held_out_rows(self, name: str) -> list[range]:
        """The ids of the rows that are scored together, on all ranks."""
        count, size = len(self.data.splits[name]), max(self.rows_per_step, DEFAULT_ROWS, self._dp_size)
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def position(self, step: int) -> dict[str, Any]:
        """The place in the data after that many steps."""
        return {**self._after(step)._asdict(), "data": self.data.fingerprint["train"]}

    def resume(self, step: int, position: Mapping[str, Any]) -> None:
        """Continue after `step` from a saved position, whatever the batch size was then. Other rows start afresh."""
        if position["data"] == self.data.fingerprint["train"]:
            self._start_at(step, _Position(position["epoch"], position["rows"], position["steps"]))
            return
        if rank() == 0:
            log.info("The training rows differ from the checkpoint's, so they start from their first epoch.")
        self._start_at(step, _Position(1, 0, 0))

    def _start_at(self, step: int, position: _Position) -> None:
        self._first_step, self._first = step, position
        later_epochs = self._cfg.epochs - position.epoch
        left = self._steps_left(position) + later_epochs * self._steps_left(_Position(0, 0, 0))
        total = step + (left if later_epochs >= 0 else 0)
        self.total_steps = min(total, self._cfg.max_steps or total)

    def _steps_left(self, position: _Position) -> int:
        """In that epoch. Its last step may be short."""
        drops = self._cfg.drop_last and self._epoch_rows >= self.rows_per_step
        steps = (math.floor if drops else math.ceil)((self._epoch_rows - position.rows) / self.rows_per_step)
        if self._cfg.max_steps_per_epoch is not None:
            steps = min(steps, self._cfg.max_steps_per_epoch - position.steps)
        return max(steps, 0)

    def _span(self, step: int) -> tuple[_Position, int]:
        """The position after a step, and the first of that epoch's rows that the step trains."""
        if step < 1:
            raise ValueError(f"step is {step}, but steps are counted from 1")
        start, steps = self._first, step - self._first_step
        if steps < 1:  # before a resume: as an unbroken run with these settings would have had it
            start, steps = _Position(1, 0, 0), step
        if steps > self._steps_left(start):
            epochs, steps = divmod(steps - self._steps_left(start) - 1, self._steps_left(_Position(0, 0, 0)))
            start, steps = _Position(start.epoch + epochs + 1, 0, 0), steps + 1
        first = start.rows + (steps - 1) * self.rows_per_step
        return _Position(start.epoch, min(first + self.rows_per_step, self._epoch_rows), start.steps + steps), first

    def _after(self, step: int) -> _Position:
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
        return np.concatenate(drawn)[order]

    def _permutation(self, size: int, *purpose: int) -> np.ndarray:
        if not self._cfg.shuffle:
            return np.arange(size, dtype=np.uint32)
        # numpy promises the same raw bits in every version, but not the same `permutation`.
        return np.argsort(np.random.PCG64([self._cfg.seed, *purpose]).random_raw(size), kind="stable").astype(np.uint32)

    def deal(self, split: Split, rows: Sequence[int]) -> list[Batch]:
        """This rank's share of those rows."""
        lengths = [split.length(row) for row in rows]
        mine = [split.row(rows[index]) for index in load_balance.deal(lengths, self._dp_size)[self._dp_rank]]
        batches = [Batch.from_rows([mine[index] for index in group], self._sharing) for group in self._groups(mine)]
        if self._cfg.pipeline_parallel_dim > 1:
            batches = [batches[index] for index in load_balance.pipeline_order([len(b.tokens) for b in batches])]
        return [replace(b, columns={name: make(split, b) for name, make in self.columns.items()}) for b in batches]

    def _groups(self, rows: Sequence[Row]) -> list[list[int]]:
        cfg = self._cfg
        fewest = cfg.gradient_accumulation_steps or 1
        if cfg.pipeline_parallel_dim > 1:
            fewest = max(fewest, _MICRO_BATCHES_PER_STAGE * cfg.pipeline_parallel_dim)
        paths = self._sharing and self._sharing.paths([s.inputs for row in rows for s in row.sequences])
        prefix = common_length(paths) if paths and len(rows) > 1 else 0
        tokens = cfg.micro_batch_tokens or auto_micro_batch_tokens(cfg, self.data.architecture, prefix)
        limits = tokens, cfg.batch_size, fewest
        if not paths:
            return load_balance.micro_batches([sum(len(s.tokens) for s in row.sequences) for row in rows], *limits)
        row_of = [index for index, row in enumerate(rows) for _ in row.sequences]
        stretches: dict[int, list[Stretch]] = {}  # by row, in the paths' order
        for sequence, path in paths.items():
            stretches.setdefault(row_of[sequence], []).extend(path)
        order = list(stretches)
        groups = load_balance.sharing_micro_batches(list(stretches.values()), *limits)
        return [sorted(order[index] for index in group) for group in groups]

    def _tokens_in_all(self) -> int:
        """Roughly, from the first step's."""
        return self.total_steps * sum(map(self._split.length, self.rows_of(1)))

    def _keep_rows_apart(self, reason: str) -> None:
        if self._sharing and rank() == 0:
            log.info(f"Rows that begin alike are computed apart, because {reason}.")
        self._sharing = None
