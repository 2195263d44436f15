"""How the batch keys decide the rows in a step."""

from tuner.config.schema import Config
from tuner.errors import UserError

DEFAULT_ROWS = 32


def rows_per_step(cfg: Config, dp_size: int) -> int:
    if cfg.global_batch_size is None and (cfg.batch_size or cfg.gradient_accumulation_steps):
        return (cfg.batch_size or 1) * (cfg.gradient_accumulation_steps or 1) * dp_size
    return cfg.global_batch_size or DEFAULT_ROWS


def step_size_conflict(cfg: Config, dp_size: int | None) -> str | None:
    """For a config with both `global_batch_size` and `gradient_accumulation_steps`. None if they are known to agree."""
    rows_a_rank = (cfg.batch_size or 1) * (cfg.gradient_accumulation_steps or 1)
    if dp_size is not None and rows_a_rank * dp_size == cfg.global_batch_size:
        return None
    rows = f"{rows_a_rank * dp_size} rows" if dp_size else f"{rows_a_rank} rows for each data-parallel rank"
    return (
        f"{cfg.describe('global_batch_size')}, but {cfg.describe('gradient_accumulation_steps')}, "
        f"which with batch_size {cfg.batch_size or 1} makes a step of {rows}."
    )


def check_step_size(cfg: Config, dp_size: int | None) -> None:
    """`dp_size` is None where the job's size is not known yet."""
    if cfg.global_batch_size is None or cfg.gradient_accumulation_steps is None:
        return
    if dp_size is None and cfg.global_batch_size % ((cfg.batch_size or 1) * cfg.gradient_accumulation_steps) == 0:
        return
    if conflict := step_size_conflict(cfg, dp_size):
        raise UserError(f"{conflict}\nKeep one of them. global_batch_size gives the same training on every layout.")
