"""`tune plan`: what a job needs, whether that fits, and what else would."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from tuner.core.devices import resolve_dtype
from tuner.rehearsal.job import Job
from tuner.rehearsal.plan import fake_cuda, layout_search
from tuner.rehearsal.plan.fit_check import GIB, USABLE, memory_here
from tuner.rehearsal.plan.footprint import Footprint, footprint
from tuner.rehearsal.plan.memory_estimate import Estimate, estimate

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
    alternatives: list[layout_search.Alternative]

    @property
    def limit(self) -> float:
        return USABLE * self.memory

    @property
    def fits(self) -> bool:
        return self.estimate.peak <= self.limit


def make_plan(
    job: Job, load: layout_search.LoadConfig, per_node: int, memory: int | None, *, search: bool, every_layer: bool
) -> Plan:
    """For GPUs, whether or not this machine has any, unless the config says `device: cpu`."""
    device = "cpu" if job.cfg.device == "cpu" else "cuda"
    if memory is None:
        memory = memory_here(device, per_node) if device == "cpu" or torch.cuda.is_available() else _USUAL_GPU
    gc.freeze()  # or the collection after each trace would walk through all of torch
    with fake_cuda.seeing_a_gpu() if device == "cuda" else nullcontext():
        own = estimate(job, every_layer=every_layer)
        return Plan(
            job=job,
            device=device,
            dtype=resolve_dtype(job.cfg),
            memory=memory,
            estimate=own,
            footprint=footprint(job, own, per_node),
            longest_row=layout_search.longest_row(job, own, USABLE * memory) if search else None,
            alternatives=layout_search.alternatives(job, load, USABLE * memory, per_node) if search else [],
        )
