"""A rank's place in the layout, and the process groups along each axis."""

from dataclasses import dataclass

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from tuner.config.layout import Layout


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one along one axis. An axis of size 1 needs no group."""

    rank: int = 0
    size: int = 1
    group: ProcessGroup | None = None


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """The processes of a job as one rank sees them, from `open_mesh`. One process is a mesh of size 1.

    Attributes:
        layout: The degree of each axis.
        device: This rank's device.
    """

    layout: Layout
    device: torch.device
    precision: str  # fp32, bf16 or mixed
    pp: Axis
    dp_replicate: Axis
    fsdp: Axis  # dp_shard and cp together: the ranks that split a row's tokens also split the weights
    cp: Axis
    tp: Axis
    ep: Axis  # those of the fsdp ranks that hold other experts, and exchange tokens
    expert_fsdp: Axis  # those that hold the same experts, and shard their weights
    pipeline_ends: Axis  # the first and last stage, which each hold a copy of tied weights
    world: Axis  # on the device, unlike the default group
    device_mesh: DeviceMesh | None  # dp_replicate, fsdp, tp; None where one process needs no FSDP
    expert_device_mesh: DeviceMesh | None  # of expert_fsdp; None where that is all of fsdp

    @property
    def dp_size(self) -> int:
        """The data-parallel degree: the number of groups of ranks that each read their own rows."""
        return self.layout.dp_size

    @property
    def dp_rank(self) -> int:
        """This rank's data-parallel index, from 0. The ranks of one TP, CP or pipeline group have the same."""
        return self.dp_replicate.rank * self.layout.dp_shard + self.fsdp.rank // self.layout.cp

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "fp32" else torch.bfloat16
