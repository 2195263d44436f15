"""DPO's reference: each answer's log-probability under the starting model, computed once so that no copy is kept."""

import logging
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tuner.core import ranks
from tuner.core.batch import Batch
from tuner.core.head import Head
from tuner.data.notes import counted
from tuner.data.sampler import Sampler
from tuner.data.splits import Split
from tuner.errors import RunError, UserError
from tuner.objectives.dpo import REFERENCE, sequence_log_probs
from tuner.run.output.claim import Output
from tuner.run.ref_cache import ReferenceCache, pair_keys, starting_model_digest
from tuner.training.engine import Engine
from tuner.training.forward_pass import forward_only, inference, is_reporting_rank, with_dummy_batches
from tuner.training.prefix_sharing import limit_sharing

log = logging.getLogger("tuner")


class _Round(NamedTuple):
    """Rows that all ranks score together."""

    split: Split
    rows: np.ndarray
    wanted: bool  # false for a step that a resumed run has behind it


def compute_reference(engine: Engine, sampler: Sampler, output: Output) -> None:
    """Give the sampler's batches the column "reference": each sequence's log-probability under the model as it is.

    Call it on every rank, before `Run` replaces the starting weights with a checkpoint's. It scores the pairs that
    the run will see, without dropout, unless the cache has them.

    Args:
        engine: The engine, whose model is the reference.
        sampler: A sampler of the rows from `prepare_pairs`.
        output: From `claim_output`.

    Raises:
        UserError: The rows are not pairs, or the run has begun.
    """
    engine.stages.record("compute_reference", before="Run")
    if not all(corpus.has_pairs for corpus in sampler.data.corpora):
        raise UserError("The recipe calls tuner.compute_reference on single rows. Read them with tuner.prepare_pairs.")
    if engine.stages.source.config_only:  # a plan has no weights to score with, and this pass needs less than a step
        sampler.columns[REFERENCE] = lambda split, batch: torch.zeros(batch.sequence_count, dtype=torch.float64)
        return
    limit_sharing(sampler.batcher, sampler.data, engine.stages)
    table = _Table(sampler)
    cache = ReferenceCache(starting_model_digest(engine.stages, output.start.record["identity"], output.cfg))
    table.values = ranks.on_rank_zero(lambda: cache.read(table.keys))
    rounds = _rounds(sampler, output)
    wanted = np.zeros(len(table.keys), bool)
    for each in rounds:
        wanted[table.slots[each.split][each.rows]] |= each.wanted
    if cached := int((wanted & table.known()).sum()):
        log.info(f"Reference: {counted(cached, 'pair')} from the cache.")
    if missing := _missing(rounds, table, wanted):
        _score(missing, engine, sampler, table, cache)
        # If another run scored some of them meanwhile, the cache keeps its values, and a resume would get those.
        table.values = np.where(
            np.isnan(kept := ranks.on_rank_zero(lambda: cache.read(table.keys))), table.values, kept
        )
    sampler.columns[REFERENCE] = table.column


class _Table:
    """Two values for each distinct pair of all splits; NaN until they are known."""

    def __init__(self, sampler: Sampler) -> None:
        keys = {split: pair_keys(split) for split in sampler.data.splits.values()}
        self.keys = np.unique(np.concatenate(list(keys.values())))
        self.slots = {split: self.keys.searchsorted(own) for split, own in keys.items()}  # by row id
        self.values = np.empty((0, 2))

    def known(self) -> np.ndarray:
        return ~np.isnan(self.values[:, 0])

    def column(self, split: Split, batch: Batch) -> Tensor:
        values = self.values[self.slots[split][list(batch.row_ids)]]
        if np.isnan(values).any():
            raise UserError("The recipe asks the sampler for a step outside the run, whose pairs have no reference.")
        return torch.from_numpy(values).flatten()


def _rounds(sampler: Sampler, output: Output) -> list[_Round]:
    """The run's own batches: scored in the same company, a pair rounds as it will in training, and starts at ln 2."""
    first_step = 1
    if checkpoint := output.start.checkpoint:
        sampler.resume(checkpoint.step, checkpoint.manifest["position"])
        first_step = checkpoint.step - checkpoint.manifest["skipped_in_a_row"]  # the run may score that step again
    splits = sampler.data.splits
    steps = range(1, sampler.total_steps + 1)
    rounds = [_Round(splits["train"], np.array(sampler.rows_of(step)), step >= first_step) for step in steps]
    for name in sorted(splits.keys() - {"train"}):
        rounds += [_Round(splits[name], np.array(rows), True) for rows in sampler.held_out_rows(name)]
    return rounds


def _missing(rounds: list[_Round], table: _Table, wanted: np.ndarray) -> list[_Round]:
    """Each unknown pair in the round where it first appears, so that a resume without the cache gets the same bits."""
    seen, missing = table.known(), []
    for split, rows, _ in rounds:
        slots = table.slots[split][rows]
        new = ~seen[slots]
        seen[slots] = True
        if wanted[slots[new]].any():
            missing.append(_Round(split, rows[new], True))
    return missing


def _pair_log_probs(head: Head, batch: Batch) -> tuple[tuple[int, ...], Tensor]:
    """The rows' ids, and the log-probabilities of their chosen and rejected answers, [rows, 2]."""
    return batch.row_ids, sequence_log_probs(head).view(-1, 2)


def _score(rounds: list[_Round], engine: Engine, sampler: Sampler, table: _Table, cache: ReferenceCache) -> None:
    stages, began, total = engine.stages, time.perf_counter(), sum(len(each.rows) for each in rounds)
    log.info(f"Reference: scoring {counted(total, 'pair')} with the starting model.")
    bar = tqdm(desc="Reference", total=total, unit=" pairs", disable=None if ranks.rank() == 0 else True, leave=False)
    with bar, inference(stages):
        for split, rows, _ in rounds:
            batches = with_dummy_batches(sampler.deal(split, rows.tolist()), stages)
            scored = forward_only(stages, batches, _pair_log_probs)
            own = [(ids, sums.cpu().numpy()) for ids, sums in filter(None, scored) if is_reporting_rank(stages)]
            parts = [part for report in ranks.from_all_ranks(own) for part in report]
            ids, values = (np.concatenate(each) for each in zip(*parts, strict=True))
            if len(broken := ids[~np.isfinite(values).all(1)]):
                raise RunError(
                    f"The starting model's log-probabilities are not finite for {split.describe(broken.tolist())}.\n"
                    "Check that model.path is a working model."
                )
            slots = table.slots[split][ids]
            table.values[slots] = values
            ranks.on_rank_zero(partial(cache.add, table.keys[slots], values))
            bar.update(len(rows))
    log.info(f"Reference: done in {tqdm.format_interval(time.perf_counter() - began)}.")
