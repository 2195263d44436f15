"""How the batch keys decide the rows in a step."""

from tuner.config.schema import Config

DEFAULT_ROWS = 32


def rows_per_step(cfg: Config, dp_size: int) -> int:
    if cfg.global_batch_size is None and (cfg.batch_size or cfg.gradient_accumulation_steps):
        return (cfg.batch_size or 1) * (cfg.gradient_accumulation_steps or 1) * dp_size
    return cfg.global_batch_size or DEFAULT_ROWS
