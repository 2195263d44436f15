"""A job's peak memory, from traces of a few of its layers."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from tuner.rehearsal.job import Job
from tuner.rehearsal.plan.trace import trace
from tuner.rehearsal.plan.trace_result import Trace

PARTS = ("weights", "gradients", "optimizer", "activations", "communication")
_FEWEST_BLOCKS = 3  # a first, a last, and one that has both neighbours


@dataclass(frozen=True)
class Estimate:
    """In bytes, on the rank that holds the most."""

    parts: dict[str, int]
    offloaded: int  # what that rank keeps in host memory
    pipeline_rank: int
    trace: Trace

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def estimate(job: Job, *, every_layer: bool = False) -> Estimate:
    first = _of_rank(job, 0, every_layer)
    blocks = first.trace.blocks_by_rank
    # Later ranks of a pipeline have fewer micro-batches in flight. Only more blocks, or the head, can outweigh that.
    others = {max(range(len(blocks)), key=blocks.__getitem__), len(blocks) - 1} - {0}
    return max([first, *(_of_rank(job, rank, every_layer) for rank in sorted(others))], key=lambda each: each.peak)


def _of_rank(job: Job, rank: int, every_layer: bool) -> Estimate:
    """Memory at any one moment of a step is linear in the layers. The peak is not: with more, it comes at another."""
    architecture = job.source.architecture
    period = math.lcm(_period(architecture.layers), 2 if job.cfg.enable_activation_checkpointing == "selective" else 1)

    def kept(periods: int, blocks: int) -> int:
        fewest = _FEWEST_BLOCKS + (blocks - _FEWEST_BLOCKS) % period
        # Where the two samples are no less work than the whole, or no blocks can be left out, trace the whole.
        whole = not architecture.can_skip_blocks or blocks <= 2 * fewest + period
        return blocks if whole else fewest + periods * period

    few = more = trace(job, rank, None if every_layer else partial(kept, 0))
    scale, missing = 0.0, few.blocks_by_rank[rank] - few.blocks
    if missing:
        more = trace(job, rank, partial(kept, 1))
        scale = missing / (more.blocks - few.blocks)

    def extended(low: int, high: int) -> int:
        return round(low + scale * (high - low))

    def parts_at(moment: Hashable) -> Counter[str]:
        return Counter({part: extended(few.peaks[moment][part], more.peaks[moment][part]) for part in PARTS})

    peak = max((parts_at(moment) for moment in few.peaks if moment in more.peaks), key=Counter.total)
    return Estimate(dict(peak), extended(few.host_bytes, more.host_bytes), rank, more)


def _period(kinds: Sequence[object]) -> int:
    return next((n for n in range(1, len(kinds)) if kinds[n:] == kinds[:-n]), max(1, len(kinds)))
