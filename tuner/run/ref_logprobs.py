"""The reference: each answer's log-probability under the starting model, computed once so that no copy is kept."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tuner.core import ranks
from tuner.core.batch import Batch
from tuner.core.stage import Stages
from tuner.data.mismatched_rows import MismatchedRows
from tuner.data.notes import counted
from tuner.data.sampler import Sampler
from tuner.data.splits import Split
from tuner.errors import RunError, UserError
from tuner.objectives.dpo import REFERENCE
from tuner.run.kto_baseline import add_kto_baseline, add_planned_baseline
from tuner.run.output.claim import Output
from tuner.run.ref_cache import ReferenceCache, mismatched_keys, row_keys, starting_model_digest
from tuner.training.engine import Engine
from tuner.training.forward_pass import inference
from tuner.training.prefix_sharing import limit_sharing
from tuner.training.row_scores import score_rows

log = logging.getLogger("tuner")
_SEQUENCES_IN_A_ROW = {"pair": 2, "labelled": 1}


class _Round(NamedTuple):
    """Rows that all ranks score together."""

    rows: np.ndarray  # their ids
    keys: np.ndarray  # by id
    deal: Callable[[list[int]], list[Batch]]  # this rank's share of the rows with those ids
    describe: Callable[[list[int]], str]
    wanted: bool  # false for a step that a resumed run has behind it


def compute_reference(engine: Engine, sampler: Sampler, output: Output) -> None:
    """Give the sampler's batches the column "reference": each sequence's log-probability under the model as it is.

    Call it on every rank, before `Run` replaces the starting weights with a checkpoint's. It scores the rows that
    the run will see, without dropout, unless the cache has them. With KTO, the sampler then also works out each step's
    baseline. It does nothing for an objective whose `needs_reference` is false, as with SimPO and ORPO.

    Args:
        engine: The engine, whose model is the reference.
        sampler: A sampler of the rows from `prepare_pairs`.
        output: From `claim_output`.

    Raises:
        UserError: The rows are not from `prepare_pairs`, or the run has begun.
    """
    stages, is_kto = engine.stages, sampler.data.row_kind == "labelled"
    stages.record("compute_reference", before="Run")
    if sampler.data.row_kind not in _SEQUENCES_IN_A_ROW:
        raise UserError("The recipe calls tuner.compute_reference on single rows. Read them with tuner.prepare_pairs.")
    if not getattr(engine.objective, "needs_reference", True):
        return
    if stages.source.config_only:  # a plan has no weights to score with, and these passes need less than a step
        sampler.columns[REFERENCE] = lambda split, batch: torch.zeros(batch.sequence_count, dtype=torch.float64)
        if is_kto:
            add_planned_baseline(sampler)
        return
    limit_sharing(sampler.batcher, sampler.data, stages)
    sequences = _SEQUENCES_IN_A_ROW[sampler.data.row_kind]
    keys = {split: row_keys(split, sequences) for split in sampler.data.splits.values()}
    rounds = list(_rounds(sampler, output, keys))
    cache = ReferenceCache(starting_model_digest(stages, output.start.record["identity"], output.cfg), sequences)
    table = _Table(rounds, cache)
    _complete(table, rounds, stages, cache, "sequence" if is_kto else "pair")

    def column(split: Split, batch: Batch) -> Tensor:
        return torch.from_numpy(table.of(keys[split][list(batch.row_ids)])).flatten()

    sampler.columns[REFERENCE] = column
    if is_kto:
        add_kto_baseline(sampler, stages, lambda split, rows: table.of(mismatched_keys(rows, keys[split])))


class _Table:
    """The log-probabilities of each distinct row of the rounds; NaN until they are known."""

    def __init__(self, rounds: list[_Round], cache: ReferenceCache) -> None:
        self.keys = np.unique(np.concatenate([each.keys[each.rows] for each in rounds]))
        self.values = ranks.on_rank_zero(lambda: cache.read(self.keys))

    def known(self) -> np.ndarray:
        return ~np.isnan(self.values[:, 0])

    def slots(self, keys: np.ndarray) -> np.ndarray:
        return self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)

    def of(self, keys: np.ndarray) -> np.ndarray:
        slots = self.slots(keys)
        if (self.keys[slots] != keys).any() or np.isnan(self.values[slots]).any():
            raise UserError("The recipe asks the sampler for a step outside the run, whose rows have no reference.")
        return self.values[slots]


def _rounds(sampler: Sampler, output: Output, keys: dict[Split, np.ndarray]) -> Iterator[_Round]:
    """The run's own batches: scored in the same company, a row rounds as it will in training, and starts at 0."""
    first_step = 1
    if checkpoint := output.start.checkpoint:
        sampler.resume(checkpoint.step, checkpoint.manifest["position"])
        first_step = checkpoint.step - checkpoint.manifest["skipped_in_a_row"]  # the run may score that step again

    def of(split: Split, rows: np.ndarray, wanted: bool) -> Iterator[_Round]:
        yield _Round(rows, keys[split], partial(sampler.deal, split), split.describe, wanted)
        if sampler.data.row_kind == "labelled":
            others = MismatchedRows(split, rows.tolist(), sampler.data.max_length)
            deal = partial(others.deal, sampler.batcher)
            yield _Round(np.arange(len(rows)), mismatched_keys(others, keys[split]), deal, others.describe, wanted)

    splits = sampler.data.splits
    for step in range(1, sampler.total_steps + 1):
        yield from of(splits["train"], np.array(sampler.rows_of(step)), step >= first_step)
    for name in sorted(splits.keys() - {"train"}):
        for rows in sampler.held_out_rows(name):
            yield from of(splits[name], np.array(rows), True)


def _complete(table: _Table, rounds: list[_Round], stages: Stages, cache: ReferenceCache, noun: str) -> None:
    """Score what the run needs and the cache lacks. The messages call a row `noun`."""
    wanted = np.zeros(len(table.keys), bool)
    for each in rounds:
        wanted[table.slots(each.keys[each.rows])] |= each.wanted
    if cached := int((wanted & table.known()).sum()):
        log.info(f"Reference: {counted(cached, noun)} from the cache.")
    if missing := _missing(rounds, table, wanted):
        _score(missing, stages, table, cache, noun)
        # If another run scored some of them meanwhile, the cache keeps its values, and a resume would get those.
        kept = ranks.on_rank_zero(lambda: cache.read(table.keys))
        table.values = np.where(np.isnan(kept), table.values, kept)


def _missing(rounds: list[_Round], table: _Table, wanted: np.ndarray) -> list[_Round]:
    """Each unknown row in the round where it first appears, so that a resume without the cache gets the same bits."""
    seen, missing = table.known(), []
    for each in rounds:
        slots = table.slots(each.keys[each.rows])
        new = ~seen[slots]
        seen[slots] = True
        if wanted[slots[new]].any():
            missing.append(each._replace(rows=each.rows[new]))
    return missing


def _score(rounds: list[_Round], stages: Stages, table: _Table, cache: ReferenceCache, noun: str) -> None:
    began, total = time.perf_counter(), sum(len(each.rows) for each in rounds)
    log.info(f"Reference: scoring {counted(total, noun)} with the starting model.")
    hidden = None if ranks.rank() == 0 else True
    with tqdm(desc="Reference", total=total, unit=f" {noun}s", disable=hidden, leave=False) as bar, inference(stages):
        for each in rounds:
            ids, values = score_rows(stages, each.deal(each.rows.tolist()))
            if len(broken := ids[~np.isfinite(values).all(1)]):
                raise RunError(
                    f"The starting model's log-probabilities are not finite for {each.describe(broken.tolist())}.\n"
                    "Check that model.path is a working model."
                )
            table.values[table.slots(each.keys[ids])] = values
            ranks.on_rank_zero(partial(cache.add, each.keys[ids], values))
            bar.update(len(each.rows))
    log.info(f"Reference: done in {tqdm.format_interval(time.perf_counter() - began)}.")
