"""A plan's weights: fake memory for a few of each stage's blocks, and no file."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from tuner.assembly.build import WeightLoader
from tuner.core.mesh import Mesh
from tuner.core.model_source import ModelSource
from tuner.core.params import local
from tuner.core.stage import Stage, Stages
from tuner.parallel.shards import allocate
from tuner.rehearsal.job import Job
from tuner.rehearsal.plan.memory_tracker import MemoryTracker
from tuner.rehearsal.plan.torch_internals import real_tensors
from tuner.rehearsal.plan.trace_result import Trace

_TEACHER_BLOCKS = 2


class TracedWeights(WeightLoader):
    """The tracker records from the first `load`, until `recording` closes. Before it, all is on the meta device."""

    def __init__(
        self,
        job: Job,
        blocks_kept: Callable[[int], int] | None,
        tracker: MemoryTracker,
        result: Trace,
        recording: ExitStack,
    ) -> None:
        self._job, self._blocks_kept, self._tracker, self._result = job, blocks_kept, tracker, result
        self._recording: ExitStack | None = recording
        self._teacher_blocks_left_out = 0

    def on_meta_device(self) -> AbstractContextManager[Any]:
        return real_tensors()  # sharding computes with a mesh's own tensors

    def blocks_to_load(self, model: Stage, mesh: Mesh, by_stage: list[range]) -> list[range]:
        """Each stage's last few."""

        def count(stages: list[range], rank: int = mesh.pp.rank) -> int:
            return sum(map(len, stages[rank :: mesh.pp.size]))

        if self._blocks_kept is None:
            kept = by_stage
        elif model.provenance.source is self._job.source:
            kept = [blocks[len(blocks) - self._blocks_kept(len(blocks)) :] for blocks in by_stage]
        elif model.architecture.can_skip_blocks and self._job.cfg.fsdp_reshard_after_forward:
            # A teacher keeps no activations, so its other blocks would add only their weights.
            kept = [blocks[-_TEACHER_BLOCKS:] for blocks in by_stage]
            self._teacher_blocks_left_out = count(by_stage) - count(kept)
        else:
            kept = by_stage
        if model.provenance.source is self._job.source:
            self._describe(model, count(kept), [count(by_stage, rank) for rank in range(mesh.pp.size)])
        return kept

    def load(self, stages: Stages, source: ModelSource, seed: int) -> None:
        if self._recording is not None:
            self._recording.enter_context(self._tracker.recording())
            self._recording = None
        with self._tracker.booking_to("weights"):
            allocate(stages)
            if stages.source is not self._job.source and self._teacher_blocks_left_out:
                block = next(block for stage in stages for block in stage.blocks())
                size = sum(local(parameter).nbytes for parameter in block.parameters())
                self._other_blocks = torch.empty(size * self._teacher_blocks_left_out, dtype=torch.uint8)

    def _describe(self, model: Stage, blocks: int, blocks_by_rank: list[int]) -> None:
        result = self._result
        result.blocks, result.blocks_by_rank = blocks, blocks_by_rank
        for parameter in model.parameters():
            if parameter.requires_grad:
                result.trained_parameters += parameter.numel()
                result.trained_bytes += parameter.nbytes
            result.weight_bytes += parameter.nbytes
            result.largest_tensor = max(result.largest_tensor, parameter.numel())
