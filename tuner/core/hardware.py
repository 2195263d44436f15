"""The facts about a rank's device that decide which code runs, and how much memory that code takes.

Ask `hardware()`, and never `tensor.is_cuda`: `tune plan` traces a GPU's branches with fake CPU tensors.
"""

import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from tuner.core.seam import Seam


class Hardware:
    """This machine's. A kind of device is `cpu` or `cuda`."""

    is_real = True  # false in a plan, which must leave the machine and its settings alone

    def has_gpu(self) -> bool:
        return torch.cuda.is_available()

    def gpu_has_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(False)

    def memory(self, kind: str, ranks_on_machine: int) -> int:
        """A rank's share, in bytes."""
        if kind == "cuda":
            return torch.cuda.get_device_properties(0).total_memory
        return min([psutil.virtual_memory().total, *container_limits()]) // ranks_on_machine

    def kind(self, device: torch.device) -> str:
        return device.type

    def is_cuda(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    def cuda_capability(self, tensor: Tensor) -> tuple[int, int]:
        """Of the tensor's device; (0, 0) if that is no GPU."""
        return torch.cuda.get_device_capability(tensor.device) if tensor.is_cuda else (0, 0)

    def group_backend(self, device: torch.device) -> str:
        # Offloaded gradients are summed on the host, so CUDA groups have gloo too.
        return "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"

    def why_no_compiler(self, device: torch.device) -> str | None:
        """What `torch.compile` lacks here, and how to get it."""
        variable, default = ("CC", "gcc") if device.type == "cuda" else ("CXX", "g++")
        compiler = os.environ.get(variable, default)
        if not shutil.which(compiler):
            return f"the compiler {compiler} is not on the PATH.\nInstall it, name another in {variable}"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Python's headers are missing.\nInstall them (python3-dev on Debian and Ubuntu)"
        return None

    def run_kernel(self, function: Callable[..., Any], args: Sequence[Any], *, compiled: bool) -> Any:
        return _compiled(function)(*args) if compiled else function(*args)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """On CUDA, one fused kernel."""
        return nn.functional.rms_norm(x, weight.shape, weight, eps)

    def causal_mask(self, queries: int, keys: int) -> Tensor | None:
        """For scaled_dot_product_attention, where the last query sees the last key. None stands for `is_causal`."""
        return None if queries == keys else causal_lower_right(queries, keys)

    def offload(self, tensor: Tensor) -> Tensor:
        """A saved activation's copy on the host, where there is no CUDA stream to make it."""
        return tensor.clone()

    def reload(self, offloaded: Tensor) -> Tensor:
        return offloaded

    def read_counts(self, counts: Tensor, *, balanced: int, most: int) -> list[int]:
        """Counts of routed tokens, on the host. A plan has no values, and takes `balanced` or `most` for each."""
        return counts.tolist()

    def communicating(self) -> AbstractContextManager[None]:
        """Tensors that are made inside are a collective's buffers."""
        return nullcontext()


HARDWARE = Seam(Hardware())


def hardware() -> Hardware:
    return HARDWARE.current


def container_limits(groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> list[int]:
    """The limits in bytes of this process's control groups, by which Docker, Kubernetes and Slurm ration memory."""
    files = []
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                files.append(groups / folder / "memory.max")
            elif controllers == "memory":  # version 1
                files.append(groups / "memory" / folder / "memory.limit_in_bytes")
    limits = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return [int(limit) for limit in limits if limit != "max"]


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)
