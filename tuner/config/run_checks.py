"""Checks across the keys for saving, validation and reporting. Nothing here imports torch."""

import re
from datetime import timedelta

from tuner.config.local_paths import local_path
from tuner.config.schema import Config
from tuner.config.schema.settings import Settings
from tuner.config.urls import is_url
from tuner.errors import UserError

_FOR_EVER = timedelta(days=20)  # in milliseconds it still fits 32 bits
_USE_SYNC_TO = "Give a local or mounted path. To keep a run at a URL, and to continue it from there, set sync_to."
_NUMBER = r"(\d+(?:\.\d+)?)"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s?)?")
_LIKE_A_CLOCK = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)")  # as SLURM writes it: [[days-]hours:]minutes:seconds


def seconds(cfg: Settings, key: str) -> float | None:
    """The duration that a key holds; None when it is off."""
    value = getattr(cfg, key)
    if value is None:
        return None
    if isinstance(value, str):
        text = value.replace(" ", "")
        match = _LIKE_A_CLOCK.fullmatch(text) or _WITH_UNITS.fullmatch(text)
        parts = match.groups() if match else ()
        value = sum(float(part or 0) * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=False))
    if not value > 0:
        raise UserError(
            f"{cfg.describe(key)}, which is not a length of time.\n"
            "Give seconds, or write it like 90m, 1h30m or 3:50:00; null turns it off."
        )
    return float(value)


def group_timeout(cfg: Config) -> timedelta:
    """How long a collective may wait. A run's watchdog, which names the step, comes first, at 10 timeouts at most."""
    timeout = seconds(cfg, "step_timeout")
    return _FOR_EVER if timeout is None else timedelta(seconds=min(12 * timeout, _FOR_EVER.total_seconds()))


def check_run_keys(cfg: Config) -> None:
    """Refuse run settings that are malformed, or that would have no effect."""
    seconds(cfg, "max_time")
    seconds(cfg, "step_timeout")
    # Taken as a path, `bucket/run` would put the mirror on the very disk that may vanish.
    place = cfg.sync_to and cfg.sync_to.removeprefix("file://")
    if place is not None and not (is_url(place) or place.startswith(("/", "~"))):
        raise UserError(
            f"{cfg.describe('sync_to')}, which is neither a store's URL nor an absolute path.\n"
            "Write it like s3://bucket/run or /mnt/nas/run, or set it to null."
        )
    for key in ("output_dir", "resume_from_checkpoint"):
        if getattr(cfg, key) == "":
            raise UserError(f"{key} is empty ({cfg.origins.get(key, 'the default')}). Set it to a folder.")
        local_path(str(getattr(cfg, key)), cfg.describe(key), _USE_SYNC_TO)
    if cfg.run_val_every_n_steps and cfg.dataset_val is None:
        raise UserError(
            f"{cfg.describe('run_val_every_n_steps')}, but there are no rows to validate on.\n"
            "Set dataset_val.path, or run_val_every_n_steps=null."
        )
    if cfg.early_stopping_patience and not cfg.run_val_every_n_steps:
        raise UserError(
            f"{cfg.describe('early_stopping_patience')}, but nothing is validated during training.\n"
            "Set run_val_every_n_steps and dataset_val.path, or early_stopping_patience=null."
        )
    if cfg.early_stopping_min_delta and not cfg.early_stopping_patience:
        raise UserError(
            f"{cfg.describe('early_stopping_min_delta')}, but early stopping is off. Set early_stopping_patience too."
        )
    for key, tracker in {"wandb_options": "wandb", "tracking_uri": "mlflow"}.items():
        if cfg.metric_logger and getattr(cfg.metric_logger, key) and tracker not in cfg.metric_logger.names:
            origin = cfg.origins.get(f"metric_logger.{key}")  # not its value, which may hold a password
            raise UserError(f"metric_logger.{key} is set ({origin}), but only {tracker} uses it. Remove it.")
    if cfg.metric_logger and not {"wandb", "mlflow"} & set(cfg.metric_logger.names):
        for key in ("project", "run_name"):
            if getattr(cfg.metric_logger, key) is not None:
                raise UserError(
                    f"{cfg.describe('metric_logger.' + key)}, but only wandb and mlflow use it. "
                    f"Remove it with ~metric_logger.{key}."
                )
