"""Whether the settings of `tune eval` suit the run that it scores."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from tuner.config.schema import Config
from tuner.config.schema.data import HeldOutConfig
from tuner.config.urls import without_credentials
from tuner.core.terminal import printable
from tuner.run.output.latest_model import run_config
from tuner.run.output.run_folder import RunFolder

log = logging.getLogger("tuner")


def check_against_run(cfg: Config, folder: RunFolder, names: Sequence[str]) -> None:
    """Warn of a model or rows that are not the run's. Rank 0 only."""
    ran = run_config(folder)
    if not ran or not any(_place(name).is_relative_to(folder.root.resolve()) for name in names):
        return
    advice = f"To score the run as it was trained, use: tune eval {shlex.quote(str(folder.root))}"
    sections = ran.get("dataset") or [{}]
    sections = sections if isinstance(sections, list) else [sections]
    trained = {_place(each["path"]) for each in sections if each.get("path")}

    def warn(setting: str, fact: str) -> None:
        log.warning("%s", printable(f"{cfg.describe(setting)}, but the run in {folder.root} {fact}.\n{advice}"))

    start = (ran.get("model") or {}).get("path")
    if start and cfg.model.path in names and _place(start) != _place(cfg.model.path):
        warn("model.path", f"started from {start}")
    if (cfg.dataset_test or cfg.dataset_val or HeldOutConfig()).fraction:
        for index, section in enumerate(cfg.dataset):
            # Rows that were saved in the run's folder move with it.
            if section.path is None or _place(section.path).parent == folder.rows.resolve():
                continue
            if _place(section.path) not in trained:
                warn(f"dataset.{index}.path", f"was trained on {sections[0].get('path') or 'other rows'}")


def _place(path: str) -> Path:
    return Path(without_credentials(path)).expanduser().resolve()
