"""`tune plan`: what a job needs, whether that fits, and what else would."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tuner.config.objective_checks import with_pairs
from tuner.core.devices import resolve_dtype
from tuner.core.hardware import HARDWARE, hardware
from tuner.rehearsal.job import Job
from tuner.rehearsal.plan import layout_search
from tuner.rehearsal.plan.fit_check import USABLE
from tuner.rehearsal.plan.footprint import Footprint, footprint
from tuner.rehearsal.plan.memory_estimate import Estimate, estimate
from tuner.rehearsal.plan.planned_hardware import AssumedGpu


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    device: str
    dtype: str
    memory: int  # a rank's, in bytes
    estimate: Estimate  # with tokens spread evenly over the experts
    worst_routing_peak: int | None  # None for a model without experts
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
    gc.freeze()  # or the collection after each trace would walk through all of torch
    with HARDWARE.supplied(AssumedGpu()) if device == "cuda" else nullcontext():
        memory = memory or hardware().memory(device, per_node)
        own = estimate(job, every_layer=every_layer)
        if own.trace.row_kind == "pair":  # a copied recipe may be DPO though its config does not say so
            job = replace(job, cfg=with_pairs(job.cfg))
        return Plan(
            job=job,
            device=device,
            dtype=resolve_dtype(job.cfg),
            memory=memory,
            estimate=own,
            worst_routing_peak=_worst_routing_peak(job, own, every_layer),
            footprint=footprint(job, own, per_node),
            longest_row=layout_search.longest_row(job, own, USABLE * memory) if search else None,
            alternatives=layout_search.alternatives(job, load, USABLE * memory, per_node) if search else [],
        )


def _worst_routing_peak(job: Job, balanced: Estimate, every_layer: bool) -> int | None:
    if not any(source and source.architecture.routings for source in (job.source, job.teacher)):
        return None
    if job.layout.tp * job.layout.ep == 1:  # a rank computes all choices of its own tokens, whichever they are
        return balanced.peak
    return estimate(replace(job, worst_routing=True), every_layer=every_layer).peak
