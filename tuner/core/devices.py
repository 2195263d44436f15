"""What `auto` means on this machine."""

import os

import torch

from tuner.config.resumed_run import resumed_identity
from tuner.config.schema import Config
from tuner.core.architecture import Architecture
from tuner.core.hardware import hardware
from tuner.errors import UserError

_CPU_MICRO_BATCH_TOKENS = 1024
_MOST_BYTES_FOR_WIDER_PRODUCTS = 1.25 * 2**30  # they gain only a few percent
_CUDA_HIDDEN_VALUES = 2**29  # tokens x hidden size x layers: about 20 GiB of activations


def resolve_device(cfg: Config) -> str:
    """`cpu` or `cuda`."""
    if cfg.device == "auto":
        return "cuda" if hardware().has_gpu() else "cpu"
    if cfg.device == "cuda" and not hardware().has_gpu():
        raise UserError(
            f"{cfg.describe('device')}, but torch {torch.__version__} finds no GPU.\n"
            "Set device=cpu, or install a CUDA build of torch on a machine with a GPU."
        )
    return cfg.device


def resolve_dtype(cfg: Config) -> str:
    """`fp32`, `bf16` or `mixed`. Most processors multiply bf16 far more slowly than fp32, so `auto` avoids it there."""
    if cfg.dtype != "auto":
        return cfg.dtype
    return "mixed" if resolve_device(cfg) == "cuda" and hardware().gpu_has_bf16() else "fp32"


def cpu_micro_batch_tokens(cfg: Config, architecture: Architecture, dp_size: int) -> int:
    """Twice the usual limit where that costs little and the machine has room, because wider products are faster.

    All ranks and all launches of a run must agree. So it goes by total memory and never by what is free, only a job on
    one machine grows, and a resumed run keeps what it began with.
    """
    usual, larger = _CPU_MICRO_BATCH_TOKENS, 2 * _CPU_MICRO_BATCH_TOKENS
    on_one_machine = os.environ.get("WORLD_SIZE", "1") == os.environ.get("LOCAL_WORLD_SIZE", "1")
    saves_memory = cfg.enable_activation_checkpointing or (cfg.lora and cfg.lora.quantize_base)
    if not on_one_machine or saves_memory or cfg.teacher:  # a teacher's size is not known here
        return usual
    if identity := resumed_identity(cfg):
        return identity.get("cpu_micro_batch_tokens", usual)
    # fp32 values of one data-parallel replica. A trained weight also has a gradient and two moments.
    state = architecture.parameter_count * (1 if cfg.lora else 4)
    per_token = sum(each.activation_values(1) + 2 * each.hidden_size for each in architecture.sublayers)
    if 4 * (larger - usual) * per_token > _MOST_BYTES_FOR_WIDER_PRODUCTS:
        return usual
    needed = 4 * (state + larger * cfg.context_parallel_dim * per_token)
    return larger if needed <= hardware().memory("cpu", dp_size) / 2 else usual


def auto_micro_batch_tokens(
    cfg: Config, architecture: Architecture, cpu_tokens: int = _CPU_MICRO_BATCH_TOKENS, prefix: int = 0
) -> int:
    """Enough tokens to keep the matrix products efficient, and few enough for their activations to stay small.

    Each micro-batch computes the `prefix` tokens that all rows share. On CPU it grows from `cpu_tokens`, to keep them
    a fifth of it.
    """
    if cfg.optimizer_in_bwd:  # a second micro-batch would keep every gradient, which that setting is there to avoid
        return 2**31
    if resolve_device(cfg) == "cpu":
        tokens = min(max(cpu_tokens, 5 * prefix), 3 * _CPU_MICRO_BATCH_TOKENS)
    else:
        values = _CUDA_HIDDEN_VALUES // (2 if resolve_dtype(cfg) == "fp32" else 1)
        tokens = min(16384, max(4096, values // (architecture.hidden_size * architecture.num_layers)))
    return tokens * cfg.context_parallel_dim
