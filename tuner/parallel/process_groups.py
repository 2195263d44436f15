"""Opening the process groups of a layout: gloo on CPU, NCCL on CUDA."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tuner.config.layout import Layout
from tuner.config.run_checks import group_timeout
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.devices import resolve_device, resolve_dtype
from tuner.core.hardware import hardware
from tuner.core.mesh import Axis, Mesh
from tuner.errors import UserError
from tuner.parallel.host import cpu_training_settings

# Axes with the same ranks share a group, for each has threads and buffers. By default group, then backend and ranks.
_OPENED: WeakKeyDictionary[Any, dict[tuple[object, ...], dist.ProcessGroup]] = WeakKeyDictionary()


@contextmanager
def open_mesh(layout: Layout, cfg: Config) -> Iterator[Mesh]:
    """Choose this rank's device, and make its process groups. Use it in a `with` statement, on every rank.

    The groups last as long as torch's default group. Training seeds torch's random generators and tunes the host.
    Both are put back on leaving, after an error too.

    Args:
        layout: From `check_layout`.
        cfg: The config, for `device` and `dtype`.

    Yields:
        The mesh.

    Raises:
        UserError: The layout is for another number of processes, or a rank does not find the GPU that it needs.
    """
    if layout.world_size != ranks.world_size():
        raise UserError(
            f"The recipe opens a layout of {layout.world_size} processes in a job of {ranks.world_size()}.\n"
            "Pass tuner.world_size() to tuner.check_layout."
        )
    device = ranks.on_every_rank(lambda: _claim_device(cfg))
    if len(set(kinds := ranks.from_all_ranks(device.type))) > 1:
        raise UserError(
            f"Rank {kinds.index('cuda')} finds a GPU, but rank {kinds.index('cpu')} finds none.\n"
            "Check that machine's driver and CUDA_VISIBLE_DEVICES, or set device=cpu."
        )
    precision = resolve_dtype(cfg)
    # FSDP does the offloading, so even one process needs a group for that.
    needs_groups = layout.world_size > 1 or cfg.fsdp_cpu_offload
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        if needs_groups and not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            undo.callback(dist.destroy_process_group)
        if device.type == "cpu" and hardware().is_real:
            undo.enter_context(cpu_training_settings(bool(cfg.enable_activation_checkpointing), layout.world_size > 1))
        yield _build_mesh(layout, device, precision, _Groups(device, group_timeout(cfg), enabled=needs_groups))
        if layout.world_size > 1:  # a rank that left early would cut off what it is still sending
            dist.barrier()


def _build_mesh(layout: Layout, device: torch.device, precision: str, groups: "_Groups") -> Mesh:
    grid = torch.arange(layout.world_size).view(layout.pp, layout.dp_replicate, layout.dp_shard * layout.cp, layout.tp)
    pp, dp_replicate, fsdp, tp = (groups.along(grid, dim) for dim in range(4))
    device_mesh = None
    if groups.enabled:
        device_mesh = DeviceMesh.from_group(
            [axis.group for axis in (dp_replicate, fsdp, tp) if axis.group is not None],
            device.type,
            mesh=grid[pp.rank],
            mesh_dim_names=("dp_replicate", "fsdp", "tp"),
        )
    ep, expert_fsdp, expert_device_mesh = Axis(), fsdp, None
    if layout.ep_across_tokens > 1:  # neighbours exchange tokens, since they are the likeliest to share a machine
        by_experts = grid.unflatten(2, (-1, layout.ep_across_tokens))
        expert_fsdp, ep = groups.along(by_experts, 2), groups.along(by_experts, 3)
        assert expert_fsdp.group is not None
        expert_device_mesh = DeviceMesh.from_group(expert_fsdp.group, device.type, mesh_dim_names=("expert_fsdp",))
    return Mesh(
        layout=layout,
        device=device,
        precision=precision,
        pp=pp,
        dp_replicate=dp_replicate,
        fsdp=fsdp,
        cp=groups.along(grid.unflatten(2, (layout.dp_shard, layout.cp)), 3) if layout.cp > 1 else Axis(),
        tp=tp,
        ep=ep,
        expert_fsdp=expert_fsdp,
        pipeline_ends=groups.along(grid[[0, -1]], 0) if layout.pp > 1 else Axis(),
        world=groups.along(grid.flatten(), 0) if layout.world_size > 1 else Axis(),
        device_mesh=device_mesh,
        expert_device_mesh=expert_device_mesh,
    )


def _claim_device(cfg: Config) -> torch.device:
    if resolve_device(cfg) == "cpu" or not hardware().is_real:
        return torch.device("cpu")
    local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if local_rank >= gpus:
        found = f"{gpus} GPUs" if gpus > 1 else f"{gpus} GPU"
        raise UserError(
            f"This machine has {found} for {os.environ.get('LOCAL_WORLD_SIZE')} processes.\n"
            f"Launch with --nproc_per_node {gpus}, or set device=cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


class _Groups:
    def __init__(self, device: torch.device, timeout: timedelta, enabled: bool) -> None:
        self._backend = hardware().group_backend(device)
        self._timeout = timeout
        self.enabled = enabled

    def along(self, grid: Tensor, dim: int) -> Axis:
        """Every rank must open every group, its own or not, in the same order."""
        mine = Axis()
        lines = grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist() if self.enabled else []
        for members in lines:
            opened, key = _OPENED.setdefault(dist.group.WORLD, {}), (self._backend, *members)
            if key not in opened:
                opened[key] = dist.new_group(members, timeout=self._timeout, backend=self._backend)
            if ranks.rank() in members:
                mine = Axis(members.index(ranks.rank()), len(members), opened[key])
        return mine
