"""From a config's name and overrides to a checked Config."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from tuner.config.builder import build
from tuner.config.checks import check_combinations
from tuner.config.interpolation import interpolate
from tuner.config.layers import apply_value, read_layers
from tuner.config.layout import check_layout
from tuner.config.resumed_run import KEPT, recorded_defaults
from tuner.config.schema import Config
from tuner.config.transform_checks import settle_transform_keys
from tuner.config.tree import Node
from tuner.config.writer import with_environment
from tuner.errors import UserError

log = logging.getLogger("tuner")


def load_config(config: str | Path | None, overrides: Sequence[str] = (), world_size: int | None = None) -> Config:
    """Load a bundled config or a file; with None, the overrides alone make the config.

    `world_size` is the job's number of processes, where that is known: it decides whether the batch keys agree.
    """
    return config_of(read_layers(config, overrides), world_size)


def config_of(tree: Node, world_size: int | None = None) -> Config:
    tree = deepcopy(tree)
    environment = interpolate(tree)
    cfg = _checked(tree)
    if kept := recorded_defaults(cfg):
        for key, value in kept.items():
            apply_value(tree, key, value, KEPT)
        cfg = _checked(tree)
    _settle_step_size(cfg, tree, world_size)
    return with_environment(cfg, environment)


def _checked(tree: Node) -> Config:
    cfg = build(tree)
    settle_transform_keys(cfg)
    check_combinations(cfg)
    return cfg


def _settle_step_size(cfg: Config, tree: Node, world_size: int | None) -> None:
    """Of `global_batch_size` and `gradient_accumulation_steps`, leave the one that decides the rows in a step."""
    if cfg.global_batch_size is None or cfg.gradient_accumulation_steps is None:
        return
    rows_a_rank = (cfg.batch_size or 1) * cfg.gradient_accumulation_steps
    dp_size = _dp_size(cfg, world_size)
    if dp_size is not None and rows_a_rank * dp_size == cfg.global_batch_size:
        cfg.gradient_accumulation_steps = None  # it adds nothing, and would contradict on another layout
        return

    rows = f"{rows_a_rank * dp_size} rows" if dp_size else f"{rows_a_rank} rows for each data-parallel rank"
    conflict = (
        f"{cfg.describe('global_batch_size')}, but {cfg.describe('gradient_accumulation_steps')}, "
        f"which with batch_size {cfg.batch_size or 1} makes a step of {rows}."
    )
    earlier, later = sorted(["global_batch_size", "gradient_accumulation_steps"], key=lambda key: tree.value[key].layer)
    if tree.value[earlier].layer != tree.value[later].layer:
        log.warning(f"{conflict} {later} was set later, so it decides.")
        setattr(cfg, earlier, None)
    elif dp_size is not None or cfg.global_batch_size % rows_a_rank:
        raise UserError(f"{conflict}\nKeep one of them. global_batch_size gives the same training on every layout.")


def _dp_size(cfg: Config, world_size: int | None) -> int | None:
    if world_size is not None:
        return check_layout(cfg, world_size).dp_size
    if cfg.data_parallel_shard_dim == -1:
        return None
    return cfg.data_parallel_shard_dim * cfg.data_parallel_replicate_dim
