"""Claiming the output folder, before any weight is read."""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from tuner.checkpoint.weight_loader import RESUMED_MODEL
from tuner.config import Config, to_yaml
from tuner.config.batches import rows_per_step
from tuner.config.checks import check_training
from tuner.config.generation_keys import check_generation_keys
from tuner.config.layout import check_layout
from tuner.config.objective_checks import refuse_teacher, with_pairs
from tuner.config.run_checks import seconds
from tuner.core import atomic_files, ranks
from tuner.core.model_source import ModelSource
from tuner.core.out_of_memory import failed_allocation, memory_advice
from tuner.core.seam import Seam
from tuner.data import Data
from tuner.data.row_order import BEGINNING, RowOrder, position_in
from tuner.data.trained_rows import write_trained_rows
from tuner.errors import Finished, RunError, Stopped, UserError
from tuner.optim.optimizer import check_optimizer
from tuner.run.metrics.loggers import Loggers
from tuner.run.mirror.mirror import Mirror
from tuner.run.mirror.uploader import Uploader
from tuner.run.output import disk_space
from tuner.run.output.few_steps import warn_of_few_steps
from tuner.run.output.fingerprint import differences, identify
from tuner.run.output.folder_lock import lock_folder
from tuner.run.output.resume import Start, TotalSteps, check_folder, choose_start
from tuner.run.output.run_folder import EARLIER_RUNS, PROBE, RECORD_KEY, STAMP, RunFolder
from tuner.run.signals import ignoring_stop_signals
from tuner.run.watchdog import SLOW_WORK

log = logging.getLogger("tuner")

_CRASH_PATIENCE = 30.0  # seconds that a crashing launch gives its last upload
_SHARING_PATIENCE = 10.0  # seconds; a network file system shows a new file late
# Bundled recipes that never look at them on a resume. DPO's reference does, and a user's own recipe may.
_IGNORE_STARTING_WEIGHTS = ("full_finetune_distributed", "distill")


@dataclass(kw_only=True)
class Output:
    """A locked output folder, and the checkpoint to start from. Leaving it lets the folder go."""

    cfg: Config
    source: ModelSource
    folder: RunFolder
    start: Start
    sizes: disk_space.Sizes
    saves_in_background: bool
    loggers: Loggers
    loggers_held: ExitStack
    held: ExitStack
    trained_rows: np.ndarray | None  # on rank 0
    uploader: Uploader | None  # on rank 0, with sync_to

    def __enter__(self) -> "Output":
        recipe = self.cfg.recipe
        if self.start.checkpoint and recipe and recipe.trains:
            dpo, grpo = self.cfg.dpo, self.cfg.grpo
            needs_no_reference = (dpo and not dpo.needs_reference) or (grpo and not grpo.beta)
            if recipe.name in _IGNORE_STARTING_WEIGHTS or needs_no_reference:
                self.held.enter_context(RESUMED_MODEL.supplied(self.source))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.loggers_held.__exit__(kind, error, traceback)  # first, since their files are mirrored too
        with self.held:
            if self.cfg.sync_to:
                self._finish_uploads(error)
        if cause := failed_allocation(error):
            raise RunError(memory_advice(self.cfg, cause)) from error

    def _finish_uploads(self, error: BaseException | None) -> None:
        def finish(patience: float | None) -> None:
            if self.uploader:
                self.uploader.finish(patience)

        if not isinstance(error, Stopped | RunError | None):  # the other ranks may be anywhere
            try:
                finish(_CRASH_PATIENCE)
            except RunError as failure:
                log.warning(f"Besides, {failure}")
            return
        try:
            with ignoring_stop_signals():
                ranks.on_rank_zero(lambda: finish(_upload_patience(self.cfg)))
        except RunError as failure:
            raise RunError(f"{error}\nBut {failure}" if error else str(failure)) from error

    def take_over(self, metrics: bytes) -> None:
        """Make the folder that of this launch. Rank 0 only. If it is killed, the same command does the rest."""
        folder, start = self.folder, self.start
        folder.restored.unlink(missing_ok=True)
        folder.remove_partials()
        if not start.checkpoint and folder.metrics.exists() and folder.metrics.stat().st_size:
            log.warning(f"{folder.root} holds no whole checkpoint, so the run starts again from its first step.")
        if atomic_files.read_json(folder.summary).get("status") == "finished":
            if not start.checkpoint and folder.metrics.exists():  # the only record of that run's steps
                folder.set_aside(folder.metrics)
            folder.set_aside(folder.summary)
        for path in start.abandoned:
            folder.set_aside(path, path.name if path.parent == folder.checkpoints else f"best_weights_{path.name}")
        if start.diverges:
            folder.set_export_aside(folder.final)
            folder.set_export_aside(folder.best)
            for export in folder.epoch_exports():
                if atomic_files.read_json(export / STAMP).get("step", 0) > start.step:
                    folder.set_export_aside(export)
            if folder.metrics.exists() and not metrics.startswith(folder.metrics.read_bytes()):
                folder.set_aside(folder.metrics)
        if self.trained_rows is not None:
            write_trained_rows(folder.root, self.trained_rows)
        config = to_yaml(self.cfg).encode()
        if folder.config.exists() and folder.config.read_bytes() != config:
            folder.set_aside(folder.config)
        folder.logs.mkdir(exist_ok=True)
        atomic_files.replace_file(folder.metrics, metrics)
        atomic_files.replace_file(folder.config, config)
        atomic_files.replace_file(folder.record, atomic_files.json_bytes(start.record))


def claim_output(cfg: Config, source: ModelSource, data: Data, *, teacher: ModelSource | None = None) -> Output:
    """Lock `output_dir`, check that this training may use it, and choose the checkpoint to resume.

    Call it on every rank.

    Args:
        cfg: The config.
        source: The model, from `find_model`.
        data: From `prepare_data` or `prepare_pairs`.
        teacher: For distillation, from `find_teacher`.

    Returns:
        The output folder, for `Run`. Enter it in a `with` statement, which releases the lock at its end.

    Raises:
        UserError: The folder is in use, holds other files or a run that differs from this one, or lacks disk space.
    """
    if teacher is None:
        refuse_teacher(cfg)
    if data.row_kind == "pair":  # so that the saved config implies its recipe
        cfg = with_pairs(cfg)
    check_training(cfg, ranks.world_size())
    check_generation_keys(cfg, "training")
    layout = check_layout(cfg, ranks.world_size())
    check_optimizer(cfg, layout)  # build_optimizer comes only once the weights are loaded
    return OUTPUT_CLAIMER.current(cfg, source, data, teacher)


def check_claim(cfg: Config, source: ModelSource, data: Data, teacher: ModelSource | None) -> None:
    """Raise what a claim would about the folder, and leave no trace. Collective."""
    folder = RunFolder(cfg.output_path)
    order, total_steps = _row_order(cfg, data)
    _check_places(cfg, folder, source, teacher)
    identity = ranks.on_rank_zero(lambda: identify(cfg, source, data.fingerprint, order.rows_per_step, teacher))
    ranks.on_rank_zero(lambda: check_folder(cfg, folder, identity, data, total_steps))


def _row_order(cfg: Config, data: Data) -> tuple[RowOrder, TotalSteps]:
    dp_size = check_layout(cfg, ranks.world_size()).dp_size
    order = RowOrder(data.splits["train"], cfg, rows_per_step(cfg, dp_size))

    def total_steps(step: int, position: dict[str, Any]) -> int:
        order.start_at(step, position_in(data.fingerprint["train"], position) or BEGINNING)
        return order.total_steps

    return order, total_steps


def _claim(cfg: Config, source: ModelSource, data: Data, teacher: ModelSource | None) -> Output:
    folder = RunFolder(cfg.output_path)
    order, total_steps = _row_order(cfg, data)

    mirror: Mirror | None = None  # these two on rank 0
    uploader: Uploader | None = None

    def lock() -> None:
        with atomic_files.writing(folder.root, UserError):
            if not (mirror and folder.read_record()):
                # First without the lock, so that a refusal, or a finished run, leaves no trace.
                check_folder(cfg, folder, identity, data, total_steps)
            held.enter_context(lock_folder(cfg, folder))
            if mirror and (record := folder.read_record()):
                mirror.refuse_another_training(differences(record["identity"], identity, cfg))
            try:
                check_folder(cfg, folder, identity, data, total_steps)
            except Finished:
                if mirror:
                    mirror.complete(_upload_patience(cfg))
                raise

    def restore() -> None:
        nonlocal mirror
        mirror = Mirror(cfg)
        mirror.restore()

    def prepare() -> None:
        nonlocal uploader
        if start.checkpoint:
            total = total_steps(start.step, start.checkpoint.manifest["position"])
        else:
            order.start_at(0, BEGINNING)
            total = order.total_steps
        epochs_left = order.position_after(total + 1).epoch - order.position_after(start.step + 1).epoch
        disk_space.check_disk(cfg, folder, sizes, start.step, total, epochs_left)
        if not start.checkpoint:
            warn_of_few_steps(cfg, data, order.rows_per_step, total)
        with atomic_files.writing(folder.root, UserError):
            if not (earlier := folder.read_record()):
                atomic_files.replace_file(folder.record, atomic_files.json_bytes(start.record))
            elif earlier[RECORD_KEY] != start.record[RECORD_KEY]:
                start.record[EARLIER_RUNS] = [*earlier.get(EARLIER_RUNS, []), earlier[RECORD_KEY]]
            for place in (folder.root, folder.checkpoints, folder.logs):
                if place.exists():
                    _probe(place).unlink()
        uploader = mirror.claim() if mirror else None
        loggers_held.enter_context(loggers.opened(cfg, folder, start.record[RECORD_KEY], start.step))

    _check_places(cfg, folder, source, teacher)
    if cfg.sync_to:
        ranks.on_rank_zero(restore)
    identity = ranks.on_rank_zero(lambda: identify(cfg, source, data.fingerprint, order.rows_per_step, teacher))
    sizes = disk_space.estimate_sizes(cfg, source.architecture)
    loggers = Loggers()
    with ExitStack() as held, ExitStack() as loggers_held:
        ranks.on_rank_zero(lock)
        _check_shared(cfg, folder)
        start = choose_start(cfg, folder, identity, total_steps)
        start = ranks.on_rank_zero(lambda: start)  # a new run's id is rank 0's
        _settle_vocab_size(data, start)
        ranks.on_rank_zero(prepare)
        return Output(
            cfg=cfg,
            source=source,
            folder=folder,
            start=start,
            sizes=sizes,
            saves_in_background=disk_space.can_stage(cfg, sizes),
            loggers=loggers,
            loggers_held=loggers_held.pop_all(),
            held=held.pop_all(),
            trained_rows=data.trained_rows,
            uploader=uploader,
        )


def _upload_patience(cfg: Config) -> float | None:
    """The last upload may take as long as a save."""
    timeout = seconds(cfg, "step_timeout")
    return timeout and SLOW_WORK * timeout


def _settle_vocab_size(data: Data, start: Start) -> None:
    """A resumed run keeps its embedding. One that records no size grew it for every token of the tokenizer."""
    if start.checkpoint:
        saved = start.checkpoint.manifest["identity"].get("vocab_size", data.tokenizer_files.vocab_size)
        data.vocab_size = max(data.vocab_size, saved)
    start.record["identity"]["vocab_size"] = data.vocab_size


OUTPUT_CLAIMER: Seam[Callable[[Config, ModelSource, Data, ModelSource | None], Output]] = Seam(_claim)


def _check_places(cfg: Config, folder: RunFolder, source: ModelSource, teacher: ModelSource | None) -> None:
    ranks.on_rank_zero(lambda: _check_place(cfg, folder, source, "model"))
    if teacher is not None:
        ranks.on_rank_zero(lambda: _check_place(cfg, folder, teacher, "teacher"))


def _check_place(cfg: Config, folder: RunFolder, source: ModelSource, role: str) -> None:
    root, model = folder.root.resolve(), source.folder.resolve()
    if root.is_relative_to(model):
        problem = f"lies inside the {role}'s folder, which is never written to"
    elif model.is_relative_to(root):
        problem = f"holds the {role} that this run starts from"
    elif blocker := next((path for path in (root, *root.parents) if path.is_file()), None):
        problem = "is a file" if blocker == root else f"cannot be made, because {blocker} is a file"
    else:
        return
    raise UserError(f"{cfg.describe('output_dir')}, which {problem}.\nSet output_dir to a new folder.")


def _probe(place: Path) -> Path:
    probe = place / PROBE
    probe.write_text(uuid.uuid4().hex)
    return probe


def _check_shared(cfg: Config, folder: RunFolder) -> None:
    """Every rank must see what rank 0 has just written."""
    if ranks.world_size() == 1:
        return

    def write() -> str:
        with atomic_files.writing(folder.root, UserError):
            return _probe(folder.root).read_text()

    def look() -> None:
        deadline = time.monotonic() + _SHARING_PATIENCE
        while time.monotonic() < deadline:
            with suppress(OSError):
                if (folder.root / PROBE).read_text() == token:
                    return
            time.sleep(0.2)
        raise UserError(
            f"{cfg.describe('output_dir')}, but rank {ranks.rank()} does not see the folder that rank 0 writes to.\n"
            "Every node writes its part of a checkpoint there. Set output_dir to a path on a shared file system."
        )

    token = ranks.on_rank_zero(write)
    try:
        ranks.on_every_rank(look)
    finally:
        if ranks.rank() == 0:
            (folder.root / PROBE).unlink()
