"""Which model a config stands for once its run has finished."""

import logging
from pathlib import Path
from typing import Any

import yaml

from tuner.config.interpolation import resolve_stored
from tuner.config.schema import Config
from tuner.config.schema.training import ModelConfig
from tuner.core import ranks
from tuner.errors import UserError
from tuner.run.output.run_folder import RunFolder

log = logging.getLogger("tuner")


def latest_model(cfg: Config) -> ModelConfig:
    """Choose between a run's export and the model that it started from. Call it on every rank.

    Returns:
        A model's section, for `find_model`. It names `final/` if `output_dir` holds a run that started from
            `model.path`, and is `cfg.model` otherwise.

    Raises:
        UserError: `output_dir` holds such a run, which has not exported a model yet.
    """

    def choose() -> ModelConfig:
        if cfg.output_dir is None:
            return cfg.model
        folder = RunFolder(cfg.output_path)
        start = run_config(folder).get("model", {}).get("path")
        if start is None or Path(start).expanduser().resolve() != Path(cfg.model.path).expanduser().resolve():
            return cfg.model
        if not folder.final.is_dir():
            raise UserError(
                f"{cfg.describe('output_dir')}, whose run has exported no weights to {folder.final} yet.\n"
                "Finish the run, or set another output_dir to use the model that it starts from."
            )
        log.info(f"Using {folder.final}. For the model that this run started from, set another output_dir.")
        return ModelConfig(path=str(folder.final))

    return ranks.on_rank_zero(choose)


def run_config(folder: RunFolder) -> dict[str, Any]:
    """The settings of the run in a folder; empty if there is none."""
    try:
        settings = yaml.safe_load(folder.config.read_bytes()) if folder.read_record() else {}
    except (OSError, yaml.YAMLError):
        return {}
    return resolve_stored(settings) if isinstance(settings, dict) else {}
