"""One rank of the user's recipe, on fake tensors and a fake process group.

The recipe's own calls assemble the model and run the engine. Only what touches the world is stood in for: the model's
files, the rows, the output folder and the other ranks.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tuner import _public
from tuner.assembly import build
from tuner.config import Config
from tuner.config.layout import Layout
from tuner.core.batch import Batch
from tuner.core.devices import resolve_device
from tuner.core.hardware import HARDWARE
from tuner.core.layer_spec import Feature
from tuner.core.mesh import Mesh
from tuner.core.params import BlockState, local
from tuner.core.stage import Stage, Stages
from tuner.data import Sampler
from tuner.errors import UserError
from tuner.parallel.pipeline_split import balanced_cuts
from tuner.rehearsal.job import Job
from tuner.rehearsal.plan import stubs
from tuner.rehearsal.plan.memory_tracker import HOST, RECEIVED, MemoryTracker
from tuner.rehearsal.plan.planned_hardware import WORKSPACES, TracedHardware
from tuner.rehearsal.plan.torch_internals import NEEDS_VALUES, fake_process_group
from tuner.training.engine import Engine

_TEACHER_BLOCKS = 2
_WHOLE_GRADIENTS = "whole gradients"  # of gathered weights: on the device even when the shards' are not


@dataclass
class Trace:
    peaks: dict[Hashable, Counter[str]]  # bytes by part, at the peak of each moment of a step
    host_bytes: int = 0  # offloaded
    blocks: int = 0  # that were traced
    blocks_by_rank: Sequence[int] = ()  # of the whole model, on each rank of a pipeline
    micro_batches: int = 0
    micro_batch_tokens: int = 0
    trained_parameters: int = 0  # this and the rest: of the whole model
    trained_bytes: int = 0
    weight_bytes: int = 0
    largest_tensor: int = 0  # values
    state_bytes_per_value: float = 0.0  # the optimizer's, in a block


def trace(job: Job, pipeline_rank: int, blocks_kept: Callable[[int], int] | None) -> Trace:
    """`blocks_kept` says how many of a stage's blocks to trace. With None, all are, and every micro-batch."""
    on_cuda = resolve_device(job.cfg) == "cuda"
    with ExitStack() as stack:
        tracer = _Tracer(job, blocks_kept, stack)
        for context in [
            stubs.quiet(),
            stubs.no_collection(),
            fake_process_group(pipeline_rank * job.layout.world_size // job.layout.pp, job.layout.world_size),
            stubs.files_and_rows(job),
            HARDWARE.supplied(TracedHardware(resolve_device(job.cfg), tracer.tracker)),
            patch.multiple(build, own_stages=tracer.own_stages, allocate=tracer.allocate),
            patch.object(_public, "Run", tracer.run),
        ]:
            stack.enter_context(context)
        try:
            job.run_recipe(deepcopy(job.cfg))
        except _Traced:
            pass
        except NEEDS_VALUES as error:
            raise UserError(
                f"The model or the recipe calls {error.func}, whose result depends on values that a plan does not "
                "have.\nMeasure it instead, with `tune run --smoke`."
            ) from None
        else:
            raise UserError("The recipe never goes through tuner.Run's steps(), so there is no step to plan.")
    offloaded = ["weights", "gradients", "optimizer"] * job.cfg.fsdp_cpu_offload
    result = tracer.result
    result.peaks, result.host_bytes = tracer.tracker.peaks(frozenset([HOST, *offloaded] if on_cuda else []))
    for parts in result.peaks.values():
        parts["gradients"] += parts.pop(_WHOLE_GRADIENTS, 0)
        parts["communication"] += round(parts.pop(RECEIVED, 0) * tracer.untraced_factor)
    return result


class _Traced(BaseException):
    """Leaves the recipe once its steps are traced. What follows them needs real weights."""


class _Tracer:
    """It also stands in for the recipe's `Run`."""

    def __init__(self, job: Job, blocks_kept: Callable[[int], int] | None, stack: ExitStack) -> None:
        self.tracker = MemoryTracker(WORKSPACES[resolve_device(job.cfg)])
        self.result = Trace({})
        self.step = 0
        self.untraced_factor = 1.0  # the step's micro-batches, over those traced
        self._job, self._blocks_kept, self._stack = job, blocks_kept, stack
        self._allocate = build.allocate
        self._passes: Counter[Hashable] = Counter()
        self._watched: set[nn.Parameter] = set()
        self._recording = False
        self._teacher_blocks_left_out = 0

    def own_stages(self, model: Stage, mesh: Mesh, trained_share: float) -> list[Stage]:
        """The real split, less each stage's earlier blocks."""
        count, blocks = mesh.layout.stage_count, model.blocks()
        cuts = [0, len(blocks)]
        if count > 1:
            costs = [float(sum(p.numel() for p in block.parameters())) for block in blocks]
            cuts = balanced_cuts(costs, model.head_cost() * trained_share, mesh.pp.size, count)
        sizes = [cuts[index + 1] - cuts[index] for index in range(count)]
        own = {index: sizes[index] for index in range(mesh.pp.rank, count, mesh.pp.size)}
        source = model.provenance.source
        if source is self._job.source:
            kept = {index: self._blocks_kept(size) for index, size in own.items()} if self._blocks_kept else own
            self._describe(model, sum(kept.values()), [sum(sizes[r :: mesh.pp.size]) for r in range(mesh.pp.size)])
        else:  # a teacher keeps no activations, so its other blocks would add only their weights
            can_cut = model.architecture.supports(Feature.PIPELINE_PARALLEL)
            whole = not (can_cut and self._blocks_kept and self._job.cfg.fsdp_reshard_after_forward)
            kept = own if whole else {index: min(size, _TEACHER_BLOCKS) for index, size in own.items()}
            self._teacher_blocks_left_out = sum(own.values()) - sum(kept.values())
        if count == 1 and kept == own:
            return [model]
        return [model.part(i, count, range(cuts[i + 1] - size, cuts[i + 1])) for i, size in kept.items()]

    def _describe(self, model: Stage, blocks: int, blocks_by_rank: list[int]) -> None:
        result = self.result
        result.blocks, result.blocks_by_rank = blocks, blocks_by_rank
        for parameter in model.parameters():
            result.trained_parameters += parameter.numel() * parameter.requires_grad
            result.trained_bytes += parameter.nbytes * parameter.requires_grad
            result.weight_bytes += parameter.nbytes
            result.largest_tensor = max(result.largest_tensor, parameter.numel())

    def allocate(self, stages: Stages) -> None:
        """Until here, all is on the meta device."""
        if not self._recording:
            self._recording = True
            self._stack.enter_context(self.tracker.recording())
        with self.tracker.booking_to("weights"):
            self._allocate(stages)
            if stages.source is not self._job.source and self._teacher_blocks_left_out:
                block = next(block for stage in stages for block in stage.blocks())
                size = sum(local(parameter).nbytes for parameter in block.parameters())
                self._other_blocks = torch.empty(size * self._teacher_blocks_left_out, dtype=torch.uint8)

    def run(self, cfg: Config, engine: Engine, sampler: Sampler, output: object) -> Any:
        self._engine, self._sampler = engine, sampler
        return nullcontext(self)

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UserError(
            "The recipe calls run.generate, whose answers depend on weights that a plan does not have.\n"
            "Measure it instead, with `tune run --smoke`."
        )

    def steps(self) -> Iterator[Sequence[Batch]]:
        """One step, with the optimizer's state in place as it is from the second on."""
        engine, layout, batches = self._engine, self._job.layout, self._sampler.micro_batches(1)
        batches.sort(key=lambda batch: -len(batch.tokens))
        self.result.micro_batches, self.result.micro_batch_tokens = len(batches), len(batches[0].tokens)
        self._watch_optimizer()
        self._make_optimizer_state()
        self.step = 2
        self._watch_stages()
        self.tracker.mark("start")
        engine.begin_step(2, 2)
        count = _enough_micro_batches(layout, len(batches)) if self._blocks_kept else len(batches)
        self.untraced_factor = len(batches) / count
        yield batches[:count]
        self._measure_state()
        raise _Traced

    def finish_step(self, **metrics: object) -> None:
        pass

    def _make_optimizer_state(self) -> None:
        optimizer = self._engine.optimizer
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.empty_like(parameter)
        optimizer.step()
        optimizer.zero_grad()

    def _watch_optimizer(self) -> None:
        def before(optimizer: torch.optim.Optimizer, *_: object) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self.tracker.rebook(parameter.grad, "gradients")
            if self.step == 2 and not self._job.cfg.optimizer_in_bwd:
                self.tracker.mark("update")
            self.tracker.part = "optimizer"

        self._engine.optimizer.register_step_pre_hook(before)
        self._engine.optimizer.register_step_post_hook(lambda *_: setattr(self.tracker, "part", None))

    def _watch_stages(self) -> None:
        """Memory grows or shrinks evenly from block to block, so peaks lie at the first and last few."""
        for stage in self._engine.stages:
            blocks = stage.blocks()
            inside = {module for block in blocks for module in block.modules()}
            own = [module for module in stage.modules() if module not in inside]
            stage.register_forward_pre_hook(partial(self._entering, [(stage.index, "stage")], own))
            stage.register_forward_hook(partial(self._leaving, [(stage.index, "stage")]))
            for index, block in enumerate(blocks):
                places = [(stage.index, place) for place in _places(index, len(blocks))]
                block.register_forward_pre_hook(partial(self._entering, places, list(block.modules())))
                block.register_forward_hook(partial(self._leaving, places))

    def _entering(self, places: Sequence[Hashable], modules: list[nn.Module], *_: object) -> None:
        self._mark("forward", places)
        for module in modules:  # FSDP has just put the gathered weights in place
            for parameter in module.parameters(recurse=False):
                if parameter.requires_grad and parameter not in self._watched:
                    self._watched.add(parameter)
                    parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _leaving(self, places: Sequence[Hashable], module: nn.Module, inputs: object, output: Any) -> None:
        self._mark("after", places)
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda _: self._mark("backward", places))

    def _on_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self.tracker.rebook(parameter.grad, _WHOLE_GRADIENTS)

    def _mark(self, phase: str, places: Sequence[Hashable]) -> None:
        self._passes.update((phase, place) for place in places)
        self.tracker.mark(*((phase, place, self._passes[phase, place]) for place in places))

    def _measure_state(self) -> None:
        """In the blocks, where there are any: those that were traced stand for most of the model."""
        stages, state = self._engine.stages, self._engine.optimizer.state
        trained: list[Tensor] = [
            p for stage in stages for block in stage.blocks() for p in block.parameters() if p.requires_grad
        ]
        trained = trained or list(state)
        values = [v.values if isinstance(v, BlockState) else v for p in trained for v in state[p].values()]
        held = sum(local(value).nbytes for value in values if isinstance(value, Tensor))
        self.result.state_bytes_per_value = held / max(1, sum(local(p.detach()).numel() for p in trained))


def _enough_micro_batches(layout: Layout, count: int) -> int:
    """As many as reach the state that later ones only repeat."""
    if layout.pp == 1:  # a first and a last; between them, replicas hold a sum that is not yet sent
        return min(count, 3 if layout.dp_replicate > 1 else 2)
    if layout.pipeline_schedule == "1f1b":
        return min(count, layout.pp + 2)
    in_even_rounds = layout.pipeline_schedule == "interleaved_1f1b" and count % layout.pp == 0
    return min(count, 3 * layout.pp) if in_even_rounds else count


def _places(index: int, count: int) -> list[int]:
    """A block's place from the start and from the end. The two end blocks are known only from their own end."""
    return [index] * (index < count - 1 or count == 1) + [index - count] * (index > 0)
