"""Where a launch starts: afresh, from the newest whole checkpoint, or from one that the user named."""

import logging
import shlex
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.checkpoint import checkpoint_format
from tuner.checkpoint.checkpoint_format import Checkpoint
from tuner.config import Config
from tuner.config.environment import reveal
from tuner.core import atomic_files, ranks
from tuner.data import Data
from tuner.errors import Finished, UserError
from tuner.run.output.fingerprint import Identity, differences, restated
from tuner.run.output.run_folder import RECORD_KEY, RunFolder

log = logging.getLogger("tuner")

TotalSteps = Callable[[int, dict[str, Any]], int]  # the run's length, when resumed at a step and data position


@dataclass(frozen=True, kw_only=True)
class Start:
    """The decision. Nothing in the folder has been moved yet."""

    record: dict[str, Any]  # for run.json
    checkpoint: Checkpoint | None
    best: Checkpoint | None = None
    diverges: bool = False  # from what the folder holds, and so its later results are abandoned
    abandoned: list[Path] = field(default_factory=list)  # checkpoints that must not outrank new ones
    changes: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def named_checkpoint(cfg: Config) -> Path | None:
    value = cfg.resume_from_checkpoint
    return None if isinstance(value, bool) or value == "auto" else Path(value).expanduser()


def check_folder(cfg: Config, folder: RunFolder, identity: Identity, data: Data, total_steps: TotalSteps) -> None:
    """Refuse a folder that this launch must not touch, or find that there is nothing to do. Only reads."""
    if foreign := folder.foreign_entries():
        shown = ", ".join(foreign[:3]) + (", ..." if len(foreign) > 3 else "")
        raise UserError(
            f"{cfg.describe('output_dir')}, which holds other files ({shown}).\n"
            "Set output_dir to a new or empty folder."
        )
    record = folder.read_record()
    has_metrics = folder.metrics.exists() and folder.metrics.stat().st_size > 0
    if cfg.resume_from_checkpoint is False and (folder.holds_results() or has_metrics):
        raise UserError(
            f"{cfg.describe('resume_from_checkpoint')}, but {folder.root} already holds a run.\n"
            "Set a new output_dir, or resume_from_checkpoint=auto to continue it."
        )
    if not record or not folder.holds_results():
        return
    changes = differences(record["identity"], identity, cfg)
    named = named_checkpoint(cfg)
    if changes and not named:
        newest = next(iter(checkpoint_format.list_steps(folder.checkpoints).values()), None)
        if _differs_by_a_correction(cfg, folder, record["identity"], identity, data):
            raise UserError(_describe_correction(folder, changes, data, newest))
        on_purpose = shlex.quote(f"resume_from_checkpoint={newest}")
        raise UserError(
            f"{folder.root} holds a run that differs from this one:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Set a new output_dir"
            + (f", or add {on_purpose} to continue that run with the changes." if newest else ".")
        )
    if not changes and (not named or _leads_to_newest(named, folder, record)):
        _check_unfinished(cfg, folder, total_steps)


def _differs_by_a_correction(cfg: Config, folder: RunFolder, saved: Identity, current: Identity, data: Data) -> bool:
    """Whether the tokens alone differ, from the same files, in a run that began before their making was corrected."""
    if saved.get("data_version", 1) >= current["data_version"] or saved["data"].keys() != current["data"].keys():
        return False
    splits = atomic_files.read_json(folder.summary).get("inputs", {}).get("data", {}).values()
    read_then = {file["xxh128"] for sections in splits for section in sections for file in section["files"]}
    read_now = {digest for corpus in data.corpora for digest in corpus.hashes}
    return read_then == read_now and not differences(saved | {"data": current["data"]}, current, cfg)


def _describe_correction(folder: RunFolder, changes: list[str], data: Data, newest: Path | None) -> str:
    lines = [
        f"{folder.root} holds a run that an earlier version of tune began. Its data files are unchanged, but this "
        "version corrects how rows are read, tokenised and held out (CHANGELOG.md lists how), so:",
        *(f"  {text}" for text in changes + data.split_notes),
        "Set a new output_dir to train on the corrected rows from the start.",
    ]
    if newest:
        lines += [
            f"Or add {shlex.quote(f'resume_from_checkpoint={newest}')} to continue that run on them.",
            f"To keep its model as it is: tune export {shlex.quote(str(newest))} NEW_FOLDER",
        ]
    return "\n".join(lines)


def choose_start(cfg: Config, folder: RunFolder, identity: Identity, total_steps: TotalSteps) -> Start:
    """Collective, with the folder locked."""
    named = named_checkpoint(cfg)
    record, saved = ranks.on_rank_zero(lambda: (folder.read_record(), checkpoint_format.list_steps(folder.checkpoints)))
    unchanged = bool(record) and not differences(record["identity"], identity, cfg)
    if named and not (unchanged and ranks.on_rank_zero(lambda: _leads_to_newest(named, folder, record))):
        start = _branch(cfg, folder, identity, named, record, saved)
    elif unchanged:
        start = _carry_on(cfg, folder, named, record | {"identity": restated(record["identity"], identity)}, saved)
    else:
        start = Start(record=_new_record(identity), checkpoint=None, diverges=True)
    if start.checkpoint is None:
        if cfg.resume_from_checkpoint is True:
            raise UserError(
                f"{cfg.describe('resume_from_checkpoint')}, but {folder.checkpoints} holds no whole checkpoint.\n"
                "Check output_dir, or set resume_from_checkpoint=auto to start from the beginning."
            )
    elif (total := total_steps(start.step, start.checkpoint.manifest["position"])) < start.step:
        raise UserError(
            f"{start.checkpoint.folder} is at step {start.step}, past the {total} steps that are asked for.\n"
            "Raise max_steps or epochs, or set a new output_dir."
        )
    return start


def _carry_on(
    cfg: Config, folder: RunFolder, named: Path | None, record: dict[str, Any], saved: dict[int, Path]
) -> Start:
    if named and (origin := ranks.on_rank_zero(lambda: _stored_origin(cfg, named))):
        record = {**record, "origin": origin}
    checkpoint, damaged = _newest_whole(saved)
    origin = record["origin"]
    if origin and (checkpoint is None or checkpoint.step < origin["step"]) and origin["step"] not in saved:
        opening = f"The run in {folder.root} began from {origin['path']}, which"
        checkpoint = _open_named(Path(reveal(origin["path"])).expanduser(), opening)
    best, damaged_best = _newest_whole(ranks.on_rank_zero(lambda: checkpoint_format.list_steps(folder.best_weights)))
    changes = differences(checkpoint.manifest["identity"], record["identity"], cfg) if checkpoint else []
    return Start(record=record, checkpoint=checkpoint, best=best, abandoned=damaged + damaged_best, changes=changes)


def _branch(
    cfg: Config, folder: RunFolder, identity: Identity, named: Path, record: dict[str, Any], saved: dict[int, Path]
) -> Start:
    """Continue from a named checkpoint, in place of whatever followed it."""
    checkpoint = _open_named(named, f"{cfg.describe('resume_from_checkpoint')}, which")
    inside, origin = ranks.on_rank_zero(lambda: (named.resolve(), _stored_origin(cfg, named)))
    same_origin = bool(record.get("origin")) and record["origin"]["id"] == checkpoint.manifest["id"]
    if not same_origin and ranks.on_rank_zero(
        lambda: (
            folder.holds_results()
            and not inside.is_relative_to(folder.root.resolve())
            and inside.parent != folder.checkpoints.resolve()
        )
    ):
        raise UserError(
            f"{cfg.describe('resume_from_checkpoint')}, but {folder.root} holds another run.\nSet a new output_dir."
        )
    on_this_line = ranks.on_rank_zero(lambda: inside.parent == folder.checkpoints.resolve())
    shared_until = checkpoint.step if on_this_line else -1
    bests = ranks.on_rank_zero(lambda: checkpoint_format.list_steps(folder.best_weights))
    comparable = bool(record) and record["identity"]["data"].get("val") == identity["data"].get("val")
    best, _ = _newest_whole({step: path for step, path in bests.items() if comparable and step <= shared_until})
    abandoned = [path for step, path in saved.items() if step > shared_until]
    return Start(
        record=_new_record(identity, origin),
        checkpoint=checkpoint,
        best=best,
        diverges=True,
        abandoned=abandoned + [path for path in bests.values() if best is None or path != best.folder],
        changes=differences(checkpoint.manifest["identity"], identity, cfg),
    )


def _new_record(identity: Identity, origin: dict[str, Any] | None = None) -> dict[str, Any]:
    return {RECORD_KEY: uuid.uuid4().hex, "origin": origin, "identity": identity}


def _origin_at(named: Path) -> dict[str, Any] | None:
    manifest = atomic_files.read_json(named / checkpoint_format.MANIFEST)
    if "id" not in manifest or "step" not in manifest:
        return None
    return {"id": manifest["id"], "step": manifest["step"], "path": str(named.resolve())}


def _stored_origin(cfg: Config, named: Path) -> dict[str, Any] | None:
    origin = _origin_at(named)
    return origin and origin | {"path": cfg.environment.conceal(origin["path"])}


def _leads_to_newest(named: Path, folder: RunFolder, record: dict[str, Any]) -> bool:
    """Whether the folder's run already continues from there. A command that is run again must not go back again."""
    origin, found = record["origin"], _origin_at(named)
    if origin and (found["id"] == origin["id"] if found else str(named.resolve()) == reveal(origin["path"])):
        return True
    newest = next(iter(checkpoint_format.list_steps(folder.checkpoints).values()), None)
    return found is not None and newest is not None and newest.resolve() == named.resolve()


def _open_named(path: Path, opening: str) -> Checkpoint:
    ranks.on_rank_zero(lambda: checkpoint_format.require_checkpoint(path, opening))
    try:
        checkpoint = checkpoint_format.open_checkpoint(path)
    except checkpoint_format.Damaged as damage:
        raise UserError(f"{damage}\nName another checkpoint in resume_from_checkpoint.") from None
    if "optimizer" not in checkpoint.manifest:
        raise UserError(
            f"{opening} holds weights alone.\nExport it with `tune export`, and set model.path to the result."
        )
    return checkpoint


def _newest_whole(saved: dict[int, Path]) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint that is whole, and the damaged ones after it."""
    damaged: list[Path] = []
    for path in saved.values():
        try:
            return checkpoint_format.open_checkpoint(path), damaged
        except checkpoint_format.Damaged as damage:
            log.warning(f"{damage} Skipping it.")
            damaged.append(path)
    return None, damaged


def _check_unfinished(cfg: Config, folder: RunFolder, total_steps: TotalSteps) -> None:
    summary = atomic_files.read_json(folder.summary)
    if summary.get("status") != "finished" or not folder.final.exists():
        return
    step, total = summary["steps"], total_steps(summary["steps"], summary["position"])
    stopping = summary["early_stopping"]
    if stopping and total >= step:
        patience = cfg.early_stopping_patience
        done = total == step or (patience is not None and patience <= stopping["patience"])
    else:
        done = total == summary["total_steps"]
    if not done:
        if total < step:
            raise UserError(
                f"The run in {folder.root} finished at step {step}, past the {total} steps that are asked for.\n"
                "Set a new output_dir."
            )
        return
    if cfg.export_dtype not in (None, summary["export_dtype"]):
        checkpoint = shlex.quote(str(checkpoint_format.step_folder(folder.checkpoints, step)))
        raise UserError(
            f"{cfg.describe('export_dtype')}, but the finished run's export is in {summary['export_dtype']}.\n"
            f"For a copy in that type: tune export {checkpoint} NEW_FOLDER --dtype {cfg.export_dtype}"
        )
    raise Finished(f"This run already finished, at step {step}; nothing was changed. The model is in {folder.final}.")
