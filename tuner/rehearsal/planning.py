"""`tune plan`: what a job needs, whether that fits, and what else would."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from tuner.core.devices import resolve_dtype
from tuner.rehearsal import kernels, searching
from tuner.rehearsal.estimating import Estimate, estimate
from tuner.rehearsal.footprint import Footprint, footprint
from tuner.rehearsal.job import Job
from tuner.rehearsal.room import GIB, USABLE, memory_here

_USUAL_GPU = 80 * GIB


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    device: str
    dtype: str
    memory: int  # a rank's, in bytes
    estimate: Estimate
    footprint: Footprint
    longest_row: int | None
    alternatives: list[searching.Alternative]

    @property
    def limit(self) -> float:
        return USABLE * self.memory

    @property
    def fits(self) -> bool:
        return self.estimate.peak <= self.limit


def make_plan(
    job: Job, load: searching.LoadConfig, per_node: int, memory: int | None, *, search: bool, every_layer: bool
) -> Plan:
    """For GPUs, whether or not this machine has any, unless the config says `device: cpu`."""
    device = "cpu" if job.cfg.device == "cpu" else "cuda"
    if memory is None:
        memory = memory_here(device, per_node) if device == "cpu" or torch.cuda.is_available() else _USUAL_GPU
    gc.freeze()  # or the collection after each trace would walk through all of torch
    with kernels.seeing_a_gpu() if device == "cuda" else nullcontext():
        own = estimate(job, every_layer=every_layer)
        return Plan(
            job=job,
            device=device,
            dtype=resolve_dtype(job.cfg),
            memory=memory,
            estimate=own,
            footprint=footprint(job, own, per_node),
            longest_row=searching.longest_row(job, own, USABLE * memory) if search else None,
            alternatives=searching.alternatives(job, load, USABLE * memory, per_node) if search else [],
        )
