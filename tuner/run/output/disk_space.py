"""Whether the disk can hold a run's checkpoints and exports, and the host's memory a staged save."""

import logging
import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tuner.checkpoint import checkpoint_format
from tuner.config import Config
from tuner.core import ranks
from tuner.core.architecture import Architecture
from tuner.core.devices import resolve_device, resolve_dtype
from tuner.errors import UserError
from tuner.run.output.run_folder import RunFolder
from tuner.transforms.lora_targets import adapter_parameters

log = logging.getLogger("tuner")

# For cgroup versions 2 and 1: the limit, the usage, and the part of that which is only cached files.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


@dataclass(frozen=True)
class Sizes:
    """In bytes, for the whole model."""

    weights: int
    checkpoint: int
    export: int


def export_dtype(cfg: Config, architecture: Architecture) -> str:
    return cfg.export_dtype or ("fp32" if resolve_dtype(cfg) == "fp32" and not architecture.quantization else "bf16")


def saves_periodically(cfg: Config) -> bool:
    return bool(cfg.save_every_n_steps or cfg.save_every_n_minutes)


def keeps_best(cfg: Config) -> bool:
    return bool(cfg.save_best and cfg.run_val_every_n_steps)


def estimate_sizes(cfg: Config, architecture: Architecture) -> Sizes:
    parameters = architecture.parameter_count
    trained = adapter_parameters(cfg.lora, architecture) if cfg.lora else parameters
    weights = trained * (2 if resolve_dtype(cfg) == "bf16" else 4)
    optimizer = cfg.optimizer._component_.rpartition(".")[2]
    has_momentum = bool(cfg.optimizer.arguments.get("momentum"))
    moments = {"SGD": int(has_momentum), "Adafactor": 0, "Muon": 1}.get(optimizer, 2)
    # Low-bit moments are counted at their least, since only what is sure not to fit is refused.
    moment = {"8bit": trained, "4bit": trained // 2}.get(optimizer[-4:], weights)
    return Sizes(weights, weights + moments * moment, export_bytes(cfg, architecture, weights))


def export_bytes(cfg: Config, architecture: Architecture, saved_weights: int) -> int:
    """With LoRA, `saved_weights` are the adapters, which an export holds beside any merged weights."""
    merged = architecture.parameter_count * (4 if export_dtype(cfg, architecture) == "fp32" else 2)
    if not cfg.lora:
        return merged
    return saved_weights if cfg.save_adapter_weights_only else merged + saved_weights


def disk_needed(cfg: Config, sizes: Sizes, saves: int, epochs: int, present: int = 0) -> int:
    """The most that a run adds to the disk with that many saves and epochs, beside `present` checkpoints."""
    keep = cfg.keep_last_n_checkpoints or present + saves
    # The oldest goes only once a new one is whole, and the exports come after that.
    at_peak, at_end = (max(0, min(saves, limit - present)) for limit in (max(keep, present) + 1, keep))
    best = sizes.weights if keeps_best(cfg) else 0
    exports = sizes.export * (2 if best else 1)
    by_epoch = sizes.export * epochs if cfg.export_every_epoch else 0
    return best + by_epoch + max(at_peak * sizes.checkpoint + best, at_end * sizes.checkpoint + exports)


def check_disk(cfg: Config, folder: RunFolder, sizes: Sizes, step: int, total_steps: int, epochs_left: int) -> None:
    """Refuse a run that is sure to fill the disk. Saves by the clock may never come, so they only warn."""
    every = cfg.save_every_n_steps
    certain = (max(total_steps - 1, step) // every - step // every if every else 0) + (
        total_steps > step and (cfg.save_at_end or bool(every and total_steps % every == 0))
    )
    possible = total_steps - step if cfg.save_every_n_minutes else certain
    present = len(checkpoint_format.list_steps(folder.checkpoints))
    free = shutil.disk_usage(folder.root).free

    def needed(saves: int) -> int:
        if not cfg.keep_last_n_checkpoints:  # how many saves the clock brings is unknown, so only the first counts
            saves = max(certain, min(saves, 1))
        return disk_needed(cfg, sizes, saves, epochs_left, present)

    def shortfall(saves: int) -> str:
        return (
            f"{_amount(needed(saves))} of disk in {folder.root}, where {_amount(free)} is free: a checkpoint takes "
            f"{_amount(sizes.checkpoint)}, and an export {_amount(sizes.export)}.\n"
            "Free some space, move output_dir, or save less: keep_last_n_checkpoints=1, save_at_end=false, "
            f"export_dtype=bf16{', export_every_epoch=false' if cfg.export_every_epoch else ''}."
        )

    if needed(certain) > free:
        raise UserError(f"This run needs {shortfall(certain)}")
    if needed(possible) > free:
        log.warning(f"If it lasts long enough to save by the clock, this run needs {shortfall(possible)}")


def can_stage(cfg: Config, sizes: Sizes) -> bool:
    """Whether every machine has the memory to copy its part of a checkpoint. Collective."""
    if not (cfg.save_in_background and (saves_periodically(cfg) or keeps_best(cfg))):
        return False
    reports = ranks.from_all_ranks((socket.gethostname(), available_memory()))
    hosts = [host for host, _ in reports]
    # Of several replicas, one does the writing.
    share = cfg.data_parallel_replicate_dim / len(hosts)
    trains_on_host = resolve_device(cfg) == "cpu" or cfg.fsdp_cpu_offload
    for host, available in reports:
        part = hosts.count(host) * share
        needed = sizes.checkpoint * min(1.0, part) + (sizes.checkpoint + sizes.weights) * part * trains_on_host
        if needed > available:
            log.warning(
                f"Saving in the background needs {_amount(needed)} of memory on {host}, which has "
                f"{_amount(available)} free, so training will wait for each save. "
                "Set save_in_background=false to silence this."
            )
            return False
    return True


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: what the machine has free, or less where a container or a SLURM job sets a limit."""
    amounts, mount, membership = [psutil.virtual_memory().available], root / "sys/fs/cgroup", root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used, reclaimable = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (mount / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # a group outside the container's view, or a limit of "max"
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                room = int((group / limit).read_text()) - int((group / used).read_text())
                amounts.append(room + sum(int(stat.get(name, 0)) for name in reclaimable))
    return max(0, min(amounts))


def _amount(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
