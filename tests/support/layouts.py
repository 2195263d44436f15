"""Short names for parallel layouts: "tp2 fsdp2 ac" is TP 2, FSDP 2 and activation checkpointing, and "one" is none."""

import math

_DEGREES = {
    "ddp": "data_parallel_replicate_dim",
    "fsdp": "data_parallel_shard_dim",
    "tp": "tensor_parallel_dim",
    "cp": "context_parallel_dim",
    "pp": "pipeline_parallel_dim",
    "ep": "expert_parallel_dim",
}
_SWITCHES = {
    "zero2": "fsdp_reshard_after_forward=false",
    "sp": "sequence_parallel=true",
    "gpipe": "pipeline_schedule=gpipe",
    "interleaved": "pipeline_schedule=interleaved_1f1b",
    "ac": "enable_activation_checkpointing=true",
    "offload": "fsdp_cpu_offload=true",
}


def settings_of(layout):
    words = [word for word in layout.split() if word != "one"]
    return " ".join(_SWITCHES.get(word) or f"{_DEGREES[word[:-1]]}={word[-1]}" for word in words)


def degrees_of(layout):
    return {word[:-1]: int(word[-1]) for word in layout.split() if word[:-1] in _DEGREES}


def ranks_of(layout):
    return math.prod(degree for axis, degree in degrees_of(layout).items() if axis != "ep")
