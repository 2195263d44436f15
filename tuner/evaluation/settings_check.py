"""Whether the settings of `tune eval` suit the run that it scores."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuner.config.generation_keys import NO_ROWS
from tuner.config.schema import Config
from tuner.data.notes import printable
from tuner.errors import UserError
from tuner.inference.generator_source import run_config
from tuner.run.output.run_folder import RunFolder

log = logging.getLogger("tuner")


def check_against_run(cfg: Config, folder: RunFolder, split: str, names: Sequence[str]) -> None:
    """Refuse a share that has trained rows in it, and warn of a model or rows that are not the run's. Rank 0 only."""
    ran = run_config(folder)
    if not ran or not any(_place(name).is_relative_to(folder.root.resolve()) for name in names):
        return
    key, advice = f"dataset_{split}", f"To score the run as it was trained, use: tune eval {folder.root}"
    held, sections = getattr(cfg, key), ran.get("dataset") or [{}]
    sections = sections if isinstance(sections, list) else [sections]
    trained = {_place(each["path"]): each for each in sections if each.get("path")}

    def warn(setting: str, fact: str) -> None:
        log.warning("%s", printable(f"{cfg.describe(setting)}, but the run in {folder.root} {fact}.\n{advice}"))

    start = (ran.get("model") or {}).get("path")
    if start and cfg.model.path in names and _place(start) != _place(cfg.model.path):
        warn("model.path", f"started from {start}")
    if not held.fraction:
        # A folder or a hub data set has splits of its own, and a file may be sliced.
        if held.path and _place(held.path) in trained and _place(held.path).is_file() and not held.split:
            warn(f"{key}.path", "was trained on that file, so these scores say nothing of new rows")
        return

    shares = [ran.get(name) or {} for name in ("dataset_val", "dataset_test")]
    had = (ran.get(key) or {}).get("fraction") or 0
    for index, section in enumerate(cfg.dataset):
        if section.path in (None, NO_ROWS):
            continue
        if (same := trained.get(_place(str(section.path)))) is None:
            warn(f"dataset.{index}.path", f"was trained on {sections[0].get('path') or 'other rows'}")
            continue
        grouped = _first_group(same, *shares)
        if held.fraction > had:
            fact = f"{cfg.describe(f'{key}.fraction')}, but the run in {folder.root} held out {had or 'none'} there"
        elif grouped != _first_group(*(vars(each) for each in (section, cfg.dataset_val, cfg.dataset_test) if each)):
            fact = f"group_by is not that of the run in {folder.root}, which held rows out by {grouped or 'prompt'}"
        else:
            continue
        raise UserError(printable(f"{fact}, so it was trained on some of these rows.\n{advice}"))


def _first_group(*sections: dict[str, Any]) -> str | None:
    return next((each["group_by"] for each in sections if each.get("group_by")), None)


def _place(path: str) -> Path:
    return Path(path).expanduser().resolve()
