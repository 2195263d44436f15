"""Recognising a failed allocation, and saying which settings help."""

import torch

from tuner.config import Config
from tuner.core import ranks
from tuner.errors import RunError


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """The failed allocation behind an error. Pipelines and compiled code wrap it in errors of their own."""
    while error is not None and not isinstance(error, RunError):
        on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
        if on_host or isinstance(error, torch.OutOfMemoryError | MemoryError):
            return error
        error = error.__cause__
    return None


def memory_advice(cfg: Config, cause: BaseException) -> str:
    on_gpu = isinstance(cause, torch.OutOfMemoryError) and "CPU" not in str(cause)
    remedies = [
        ("a lower micro_batch_tokens, or batch_size=1 (beside global_batch_size)", cfg.batch_size != 1),
        ("enable_activation_checkpointing=true", not cfg.enable_activation_checkpointing),
        ("fsdp_reshard_after_forward=true", not cfg.fsdp_reshard_after_forward),
        ("data_parallel_replicate_dim=1, to shard the weights instead", cfg.data_parallel_replicate_dim > 1),
        ("more GPUs, with a higher tensor_parallel_dim, or context_parallel_dim for long rows", on_gpu),
        ("fsdp_cpu_offload=true", on_gpu and not cfg.fsdp_cpu_offload),
        ("save_in_background=false", not on_gpu and cfg.save_in_background),
    ]
    detail = ". ".join(str(cause).partition("\n")[0].rpartition("DefaultCPUAllocator: ")[2].split(". ")[:3])
    return (
        f"out of {'GPU' if on_gpu else 'host'} memory on rank {ranks.rank()}{f' ({detail})' if detail else ''}.\n"
        "These use less, and leave the training as it is:\n"
        + "".join(f"  {remedy}\n" for remedy, applies in remedies if applies)
        + "These use less, and change it: a lower tokenizer.max_seq_len; dtype=bf16."
    )
