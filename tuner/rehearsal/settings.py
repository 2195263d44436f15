"""A user's config with some settings replaced for a rehearsal."""

from collections.abc import Mapping
from copy import deepcopy
from functools import reduce
from typing import Any

from tuner.config import Config

ONE_PROCESS = {
    "data_parallel_shard_dim": 1,
    "data_parallel_replicate_dim": 1,
    "tensor_parallel_dim": 1,
    "pipeline_parallel_dim": 1,
    "context_parallel_dim": 1,
    "sequence_parallel": False,
    "fsdp_cpu_offload": False,
}


def value_of(cfg: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), cfg)


def replaced(cfg: Config, changes: Mapping[str, Any], origin: str) -> Config:
    """A copy with those dotted keys changed. Messages about them will name `origin`."""
    cfg = deepcopy(cfg)
    for key, value in changes.items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, cfg), name, value)
        cfg.origins = {other: at for other, at in cfg.origins.items() if not other.startswith(f"{key}.")}
        cfg.origins[key] = origin
    return cfg
