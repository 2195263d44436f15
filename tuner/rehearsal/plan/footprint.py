"""What a job needs besides its devices: disk, host memory and downloads."""

import math
from dataclasses import dataclass
from pathlib import Path

from tuner import hub_client
from tuner.config import Config
from tuner.config.schema.training import ModelConfig
from tuner.core.devices import resolve_device
from tuner.core.model_source import ModelSource
from tuner.models import model_folder
from tuner.models.hf_config import text_part
from tuner.rehearsal.job import Job
from tuner.rehearsal.plan.memory_estimate import Estimate
from tuner.run.output import disk_space

# Python, torch and the device's libraries. An allowance, since no trace sees them.
PROCESS_BYTES = {"cpu": 2**29, "cuda": 3 * 2**30}


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    checkpoint: int
    export: int
    disk: int  # of output_dir, at its fullest
    model_files: int
    download: int  # of those, what is not on this machine yet
    host: int  # on each machine


def footprint(job: Job, estimate: Estimate, per_node: int) -> Footprint:
    cfg, traced, device = job.cfg, estimate.trace, resolve_device(job.cfg)
    weights = traced.trained_bytes if cfg.lora else traced.weight_bytes
    checkpoint = round(weights + traced.trained_parameters * traced.state_bytes_per_value)
    export = disk_space.export_bytes(cfg, job.source.architecture, weights)
    disk = disk_space.disk_needed(cfg, disk_space.Sizes(weights, checkpoint, export), _saves(cfg), cfg.epochs)

    models = [(cfg.model, job.source)]
    if cfg.teacher and job.teacher:
        models.append((ModelConfig(path=cfg.teacher.path, revision=cfg.teacher.revision), job.teacher))
    files = sum(_stored_bytes(source) for _, source in models)
    download = sum(_stored_bytes(source) for model, source in models if not _is_here(model))

    stages_saves = cfg.save_in_background and (disk_space.saves_periodically(cfg) or disk_space.keeps_best(cfg))
    # Of several replicas, one does the writing.
    staged = checkpoint * min(1.0, per_node * job.layout.dp_replicate / job.layout.world_size) * stages_saves
    each = PROCESS_BYTES[device] + estimate.offloaded + (estimate.peak if device == "cpu" else 0)
    in_transit = 2 * 4 * traced.largest_tensor  # rank 0 reads and exports one whole tensor at a time
    return Footprint(checkpoint, export, disk, files, download, round(per_node * each + max(staged, in_transit)))


def _saves(cfg: Config) -> int:
    """A plan has no rows to tell the run's length, so it counts enough saves to reach the disk's peak."""
    if not disk_space.saves_periodically(cfg):
        return int(cfg.save_at_end)
    if cfg.max_steps and cfg.save_every_n_steps and not cfg.save_every_n_minutes:
        return math.ceil(cfg.max_steps / cfg.save_every_n_steps)
    return (cfg.keep_last_n_checkpoints or 0) + 1


def _stored_bytes(source: ModelSource) -> int:
    if quantization := source.architecture.quantization:  # the tables stay in bf16
        a, size = source.architecture, 1 if quantization.method == "fp8" else 17 / 32  # bytes a value
        return round(a.parameter_count * size + a.table_parameter_count * (2 - size))
    settings = {**text_part(source.config), **source.config}  # Qwen3.5 states the type only in its text part
    stored = settings.get("dtype") or settings.get("torch_dtype")
    return source.architecture.parameter_count * (2 if stored in ("bfloat16", "float16") else 4)


def _is_here(model: ModelConfig) -> bool:
    if Path(model.path).expanduser().is_dir():
        return True
    folder = hub_client.cached_folder(model.path, model.revision)
    return folder is not None and all((folder / name).exists() for name in model_folder.weight_names(folder))
