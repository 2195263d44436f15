"""What a model has been trained on, as its run's folder records it: sorted 64-bit hashes, and no text.

The record includes that of the run which the model was finetuned from. It stays out of exports, which get published.
"""

import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuner.config import load_config
from tuner.config.objective_checks import implied_row_kind
from tuner.config.schema import Config
from tuner.config.schema.data import DatasetConfig
from tuner.core import atomic_files
from tuner.core.terminal import printable
from tuner.data import held_out
from tuner.data.readers.sources import Section
from tuner.data.section_reader import SectionReader
from tuner.errors import UserError

TRAINED_ROWS = "trained_rows.npy"  # in a run's folder
_DEEPEST_MODEL = 3  # folders below a run's, as in superseded/final_step_9/adapter


class TrainedRows(NamedTuple):
    hashes: np.ndarray
    unknown: list[str]  # a sentence for each run whose rows could not be found out


def trained_by(models: Iterable[str | Path], cfg: Config, followed: tuple[Path, ...] = ()) -> TrainedRows:
    """For exports, adapters, checkpoints or run folders. A model that lies in no run's folder adds nothing."""
    parts, unknown = [], []
    for run in dict.fromkeys(filter(None, map(_run_holding, models))):
        if run in followed:
            continue
        try:
            found = _read(run) if (run / TRAINED_ROWS).exists() else _rebuild(run, cfg, (*followed, run))
        except UserError as error:
            unknown.append(_unknown(run, str(error).partition("\n")[0]))
        else:
            parts.append(found.hashes)
            unknown += found.unknown
    return TrainedRows(held_out.distinct(parts), unknown)


def trained_before(cfg: Config) -> TrainedRows:
    """What the weights that this run starts from have seen."""
    models = _starting_models(cfg)
    if cfg.output_dir and atomic_files.read_json(cfg.output_path / "run.json").get("origin"):
        models.append(cfg.output_dir)  # it was continued from a checkpoint, which may have had other rows
    return trained_by(models, cfg)


def write_trained_rows(run: Path, hashes: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, hashes)
    atomic_files.replace_file(run / TRAINED_ROWS, content.getvalue())


def _starting_models(cfg: Config) -> list[str]:
    named = (cfg.model.path, cfg.lora and cfg.lora.adapter, cfg.resume_from_checkpoint)
    return [name for name in named if isinstance(name, str) and name != "auto"]


def _run_holding(model: str | Path) -> Path | None:
    place = Path(model).expanduser().resolve()
    folders = [place, *place.parents[:_DEEPEST_MODEL]] if place.is_dir() else []
    return next((folder for folder in folders if "tune_run" in atomic_files.read_json(folder / "run.json")), None)


def _read(run: Path) -> TrainedRows:
    try:
        return TrainedRows(np.load(run / TRAINED_ROWS), [])
    except (OSError, ValueError, EOFError):
        raise UserError(f"Its {TRAINED_ROWS} cannot be read.") from None


def _rebuild(run: Path, cfg: Config, followed: tuple[Path, ...]) -> TrainedRows:
    """The first release kept no record, so read the run's files again, and divide them as that release did."""
    summary = atomic_files.read_json(run / "summary.json")
    if not summary:  # it never began to train
        return TrainedRows(held_out.distinct([]), [])
    if "data_version" in atomic_files.read_json(run / "run.json")["identity"]:
        raise UserError(f"Its {TRAINED_ROWS} is gone.")
    ran = load_config(run / "config.yaml")
    low, high = held_out.intervals(ran)["train"]
    earlier = trained_by(_starting_models(ran), cfg, followed)
    sections, chosen, doubts = [], [], []
    for index, group_by in enumerate(held_out.group_columns(ran)):
        files = [file["xxh128"] for file in summary["inputs"]["data"]["train"][index]["files"]]
        reader = _open_again(ran, index, group_by, files, cfg)
        if reader.source.hashes != files:  # what is there now is still likely to have been trained
            doubts.append(f"It has no record, and {ran.dataset[index].path or 'its data'} has changed.")
        hashes, _ = reader.hashes()
        sections.append(hashes)
        chosen.append(
            held_out.within(
                hashes.rows["group" if group_by or implied_row_kind(ran) == "pair" else "original"], low, high
            )
        )
    if _began_on_other_rows(run):
        doubts.append("It has no record, and was continued with other rows than it began with.")
    return TrainedRows(
        held_out.distinct([held_out.trained_hashes(sections, chosen), earlier.hashes]),
        [*earlier.unknown, *(_unknown(run, doubt) for doubt in doubts[:1])],
    )


def _began_on_other_rows(run: Path) -> bool:
    record = atomic_files.read_json(run / "run.json")
    if not record["origin"] or _run_holding(record["origin"]["path"]) not in (run, None):
        return False
    before = atomic_files.read_json(Path(record["origin"]["path"], "checkpoint.json"))
    return not before or before["identity"]["data"]["train"] != record["identity"]["data"]["train"]


def _open_again(ran: Config, index: int, group_by: str | None, files: list[str], cfg: Config) -> SectionReader:
    """The run's section. If its files have moved, the present config may name them."""
    keys = ran.dataset[index]
    # A folder's config may be anyone's, so no function is called that the user has not named.
    if (keys.transform or keys._component_) and _code(keys) not in map(_code, cfg.dataset):
        raise UserError(f"It has no record, and read them with {keys._component_ or keys.transform}.")
    readers = {}
    for path in dict.fromkeys([keys.path, *(each.path for each in cfg.dataset if each.path)]):
        with suppress(UserError):
            section = Section(ran, f"dataset.{index}", replace(keys, path=path), implied_row_kind(ran))
            readers[path] = SectionReader(section, group_by)
            if readers[path].source.hashes == files:
                return readers[path]
    if keys.path not in readers:
        raise UserError(f"It has no record, and {keys.path or keys._component_} cannot be read.")
    return readers[keys.path]


def _unknown(run: Path, reason: str) -> str:
    return printable(f"It is not known which rows the run in {run} trained. {reason}")


def _code(keys: DatasetConfig) -> tuple[Any, ...]:
    return keys.transform, keys._component_, keys.arguments, keys._component_ and keys.path
