"""`tune run --smoke`: a few steps of the real job on the real machine, in a scratch folder."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from tuner.config import Config
from tuner.config.changes import replaced
from tuner.core import atomic_files, ranks
from tuner.core.hardware import hardware
from tuner.core.terminal import print_table
from tuner.data.sampler import SAMPLER_CLASS, Sampler
from tuner.errors import Stopped, UserError
from tuner.rehearsal.plan.fit_check import GIB
from tuner.rl.rollout_source import Rollouts
from tuner.run.metrics.history import peak_memory_gib
from tuner.run.output import disk_space
from tuner.run.output.claim import Output
from tuner.run.run import RUN_CLASS, Run
from tuner.run.step_source import StepSource
from tuner.training.engine import Engine

log = logging.getLogger("tuner")

# The first step compiles and warms up. The last meets the longest rows again, with the optimizer's state in place.
_STEPS, _ORDINARY_STEPS, _SAVED_STEP = 4, (2, 3), 3
_STEPS_SAMPLED = 100
_ONE_SAVE = {"save_every_n_steps": _SAVED_STEP, "save_every_n_minutes": None, "save_at_end": False}
_OFF = dict.fromkeys(["metric_logger", "sync_to", "profiler", "max_time", "early_stopping_patience"])


def smoke_test(run_recipe: Callable[[Config], None], cfg: Config) -> None:
    """Call it on every rank, in place of the recipe."""
    scratch = ranks.on_rank_zero(lambda: _scratch_beside(cfg))
    log.info(f"Smoke test: {_STEPS} steps in {scratch}, which is removed afterwards.")
    # The config keeps its length, so that the disk is checked and kernels are chosen as for the real run.
    changes = _OFF | {"output_dir": str(scratch), "resume_from_checkpoint": "auto"}
    try:
        with SAMPLER_CLASS.supplied(_SmokeSampler), RUN_CLASS.supplied(_SmokeRun):
            run_recipe(replaced(cfg, changes, "set by --smoke"))
    except Stopped as stop:
        raise Stopped(stop.signal, "The smoke test was stopped. Nothing of it is kept.") from None
    finally:
        if ranks.rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _scratch_beside(cfg: Config) -> Path:
    """On the disk that the run will write to, which all its machines share."""
    wanted = cfg.output_path.resolve()
    parent = wanted if wanted.is_mount() else next(folder for folder in wanted.parents if folder.exists())
    with atomic_files.writing(parent, UserError):
        return Path(tempfile.mkdtemp(prefix=f"{wanted.name}.smoke-", dir=parent))


class _SmokeSampler(Sampler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.real_steps, self.total_steps = self.total_steps, _STEPS
        self.lengths = {
            name: np.concatenate([selection.lengths() for selection in split.selections])
            for name, split in self.data.splits.items()
        }

    def rows_of(self, step: int) -> list[int]:
        if step in _ORDINARY_STEPS:
            return super().rows_of((step - _ORDINARY_STEPS[0]) % self.real_steps + 1)
        return self.longest("train")

    def held_out_rows(self, name: str) -> list[Any]:
        return [self.longest(name)]

    def longest(self, name: str) -> list[int]:
        return np.argsort(-self.lengths[name], kind="stable")[: self.rows_per_step].tolist()

    def tokens_of(self, step: int) -> int:
        return int(self.lengths["train"][self.rows_of(step)].sum())

    def real_tokens(self) -> float:
        steps = range(1, self.real_steps + 1, -(-self.real_steps // _STEPS_SAMPLED))
        real_rows = map(super().rows_of, steps)
        return self.real_steps * float(np.mean([self.lengths["train"][rows].sum() for rows in real_rows]))


class _SmokeRun(Run):
    """The real run, with one save, and a report at its end."""

    def __init__(self, cfg: Config, engine: Engine, sampler: StepSource, output: Output) -> None:
        if not isinstance(sampler, _SmokeSampler):
            raise UserError("--smoke chooses the rows through tuner.Sampler, which the recipe does not use.")
        self._real_cfg, self._rows = cfg, sampler
        if isinstance(sampler, Rollouts):
            sampler.is_rehearsal = True
        if disk_space.saves_periodically(cfg):  # one save is enough, and may be a terabyte
            cfg, output = replaced(cfg, _ONE_SAVE), replace(output, cfg=replaced(output.cfg, _ONE_SAVE))
        super().__init__(cfg, engine, sampler, output)

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        super().__exit__(kind, *details)
        if kind is None and self.step == _STEPS:
            peak = max(ranks.from_all_ranks(peak_memory_gib(self._engine.mesh.device)))
            if ranks.rank() == 0:
                self._print_report(peak)

    def stop_early(self, reason: str = "") -> None:
        """The report needs every step."""

    def _print_report(self, peak_gib: float) -> None:
        cfg, sampler, seconds = self._real_cfg, self._rows, self._stopwatch.latest
        device = self._engine.mesh.device.type
        step_seconds, steps = self._history.series("step_time_s"), sampler.real_steps
        per_token = sum(map(step_seconds.__getitem__, _ORDINARY_STEPS)) / sum(map(sampler.tokens_of, _ORDINARY_STEPS))
        total = training = per_token * sampler.real_tokens()
        if cfg.grpo:  # a step takes as long as its completions are, and only some steps sample
            sampling = self._history.series("sampling_time_s")
            trained = np.mean([step_seconds[step] - sampling[step] for step in _ORDINARY_STEPS])
            sampled = [sampling[step] for step in range(1, _STEPS + 1, cfg.grpo.iterations)]
            total = training = steps * float(trained + np.mean(sampled[1:] or sampled) / cfg.grpo.iterations)
        room = f" of {hardware().memory(device, 1) / GIB:.1f}" if device == "cuda" else ""
        rows = [
            ("peak memory", f"{peak_gib:.2f}{room} GiB, on the fullest rank"),
            ("longest row", f"{sampler.lengths['train'].max():,} tokens"),
            ("a step", f"{training / steps:.2f} s; of the longest rows, {step_seconds[_STEPS]:.2f} s"),
        ]
        if "validation" in seconds:
            lengths, every = sampler.lengths["val"], cfg.run_val_every_n_steps
            whole = seconds["validation"] * lengths.sum() / lengths[sampler.longest("val")].sum()
            total += whole * (1 + (-(-steps // every) if every else 1))
            rows.append(("a validation", f"{whole:.2f} s"))
        if "save" in seconds:
            written = self._checkpointer.writer.longest_seconds
            by_clock = training / (60 * cfg.save_every_n_minutes) if cfg.save_every_n_minutes else 0
            by_step = steps / cfg.save_every_n_steps if cfg.save_every_n_steps else 0
            total += int(max(by_clock, by_step)) * seconds["save"] + (written if cfg.save_at_end else 0)
            rows.append(("a save", f"{written:.2f} s, holding training up for {seconds['save']:.2f} s"))
        if "export" in seconds:
            total += seconds["export"] * (2 if disk_space.keeps_best(cfg) else 1)
            rows.append(("the export", f"{seconds['export']:.2f} s"))
        rows.append(("projected time", f"{timedelta(seconds=round(total))} for {steps:,} steps, after loading"))
        print_table(["smoke test", "passed"], rows)
