"""A user's config with some settings replaced for a rehearsal."""

from functools import reduce
from typing import Any

from tuner.config import Config

ONE_PROCESS = {
    "data_parallel_shard_dim": 1,
    "data_parallel_replicate_dim": 1,
    "tensor_parallel_dim": 1,
    "pipeline_parallel_dim": 1,
    "context_parallel_dim": 1,
    "expert_parallel_dim": 1,
    "sequence_parallel": False,
    "fsdp_cpu_offload": False,
}


def value_of(cfg: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), cfg)
