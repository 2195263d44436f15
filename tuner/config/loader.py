"""From a config's name and overrides to a checked Config."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from tuner.config.batches import step_size_conflict
from tuner.config.builder import build
from tuner.config.changes import replaced
from tuner.config.checks import check_combinations
from tuner.config.interpolation import interpolate
from tuner.config.layers import apply_value, read_layers
from tuner.config.layout import check_layout
from tuner.config.muon_settings import settle_muon
from tuner.config.objective_checks import settle_objective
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
    cfg, resolved = settle(tree)
    check_combinations(cfg)
    return _settle_step_size(cfg, resolved, world_size)


def settle(tree: Node) -> tuple[Config, Node]:
    """The config with the defaults that depend on other keys, and the tree with each `${...}` resolved."""
    resolved = deepcopy(tree)
    environment = interpolate(resolved)
    cfg = _with_defaults(resolved)
    if kept := recorded_defaults(cfg):
        for key, value in kept.items():
            apply_value(resolved, key, value, KEPT)
        cfg = _with_defaults(resolved)
    return with_environment(replace(cfg, tree=deepcopy(tree)), environment), resolved


def _with_defaults(tree: Node) -> Config:
    return settle_muon(settle_objective(settle_transform_keys(build(tree))))


def _settle_step_size(cfg: Config, tree: Node, world_size: int | None) -> Config:
    """Of `global_batch_size` and `gradient_accumulation_steps`, leave the one that decides the rows in a step.

    Where one file sets both and they disagree, both stay, and a training refuses them.
    """
    if cfg.global_batch_size is None or cfg.gradient_accumulation_steps is None:
        return cfg
    conflict = step_size_conflict(cfg, _dp_size(cfg, world_size))
    if conflict is None:
        return replace(cfg, gradient_accumulation_steps=None)  # it adds nothing, and would contradict on another layout
    earlier, later = sorted(["global_batch_size", "gradient_accumulation_steps"], key=lambda key: tree.value[key].layer)
    if tree.value[earlier].layer == tree.value[later].layer:
        return cfg
    log.warning(f"{conflict} {later} was set later, so it decides.")
    return replaced(cfg, {earlier: None}, tree.value[later].origin)


def _dp_size(cfg: Config, world_size: int | None) -> int | None:
    if world_size is not None:
        with suppress(UserError):  # only a training needs its layout to fit
            return check_layout(cfg, world_size).dp_size
    if cfg.data_parallel_shard_dim == -1:
        return None
    return cfg.data_parallel_shard_dim * cfg.data_parallel_replicate_dim
