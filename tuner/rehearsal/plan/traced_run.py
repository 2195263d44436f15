"""A plan's run: one step, with a mark at each moment where memory may peak, and nothing written."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from tuner.config import Config
from tuner.config.layout import Layout
from tuner.core.batch import Batch
from tuner.core.params import BlockState, local
from tuner.data import Sampler
from tuner.errors import UserError
from tuner.parallel.fsdp import gathered_weights
from tuner.parallel.mixed_precision import uses_bf16_copies
from tuner.rehearsal.plan.memory_tracker import MemoryTracker
from tuner.rehearsal.plan.trace_result import Trace
from tuner.rl.rollout_source import Rollouts
from tuner.run.run import Run
from tuner.training.engine import Engine

WHOLE_GRADIENTS = "whole gradients"  # of gathered weights: on the device even when the shards' are not


class StepTraced(BaseException):
    """Leaves the recipe once its step is traced. What follows needs real weights."""


@dataclass(frozen=True)
class TracedOutput:
    """What `claim_output` returns in a plan, and the recipe hands to its run: no folder, but the trace to fill in."""

    tracker: MemoryTracker
    result: Trace
    every_micro_batch: bool

    def __enter__(self) -> "TracedOutput":
        return self

    def __exit__(self, *details: object) -> None:
        pass


class TracedRun(Run):
    """It shares only the public methods' meaning with `Run`, and none of its state."""

    def __init__(self, cfg: Config, engine: Engine, sampler: Sampler, output: TracedOutput) -> None:
        self.step = 0
        self._cfg, self._engine, self._sampler = cfg, engine, sampler
        self._tracker, self._result, self._every_micro_batch = output.tracker, output.result, output.every_micro_batch
        self._passes: Counter[Hashable] = Counter()
        self._watched = WeakTensorKeyDictionary()  # weakly, or it would keep the bf16 copies past their step

    def __enter__(self) -> "TracedRun":
        return self

    def __exit__(self, *details: object) -> None:
        pass

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UserError(
            "The recipe calls run.generate, whose answers depend on weights that a plan does not have.\n"
            "Measure it instead, with `tune run --smoke`."
        )

    def steps(self) -> Iterator[Sequence[Batch]]:
        """One step, with the optimizer's state in place as it is from the second on."""
        engine, layout, batches = self._engine, self._engine.mesh.layout, self._sampler.micro_batches(1)
        batches.sort(key=lambda batch: -len(batch.tokens))
        self._result.micro_batches, self._result.micro_batch_tokens = len(batches), len(batches[0].tokens)
        self._watch_optimizer()
        self._make_optimizer_state()
        self.step = 2
        self._watch_stages()
        if isinstance(self._sampler, Rollouts):  # the KV cache is not counted: it takes a share of what is left
            self._tracker.mark("gathering")
            with gathered_weights(engine.stages):
                self._tracker.mark("sampling")
        self._tracker.mark("start")
        engine.begin_step(2, 2)
        count = len(batches) if self._every_micro_batch else _enough_micro_batches(layout, len(batches))
        self._result.traced_micro_batches = count
        yield batches[:count]
        self._measure_state()
        raise StepTraced

    def finish_step(self, **metrics: Any) -> dict[str, Any]:
        return defaultdict(float, metrics, step=self.step)  # a recipe's rule may read any metric

    def stop_early(self, reason: str = "") -> None:
        pass

    def new_checkpoints(self) -> list[Path]:
        return []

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
                        self._tracker.rebook(parameter.grad, "gradients")
            if self.step == 2 and not self._cfg.optimizer_in_bwd:
                self._tracker.mark("update")
            self._tracker.part = "optimizer"

        self._engine.optimizer.register_step_pre_hook(before)
        self._engine.optimizer.register_step_post_hook(lambda *_: setattr(self._tracker, "part", None))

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
        for module in modules:  # FSDP has just put the gathered weights in place, or the executor the bf16 copies
            for parameter in module.parameters(recurse=False):
                if parameter.requires_grad and parameter not in self._watched:
                    self._watched[parameter] = True
                    if uses_bf16_copies(self._engine.stages):
                        self._tracker.rebook(parameter, "weights")
                    parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _leaving(self, places: Sequence[Hashable], module: nn.Module, inputs: object, output: Any) -> None:
        self._mark("after", places)
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda _: self._mark("backward", places))

    def _on_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._tracker.rebook(parameter.grad, WHOLE_GRADIENTS)

    def _mark(self, phase: str, places: Sequence[Hashable]) -> None:
        self._passes.update((phase, place) for place in places)
        self._tracker.mark(*((phase, place, self._passes[phase, place]) for place in places))

    def _measure_state(self) -> None:
        """In the blocks, where there are any: those that were traced stand for most of the model."""
        stages, state = self._engine.stages, self._engine.optimizer.state
        trained: list[Tensor] = [
            p for stage in stages for block in stage.blocks() for p in block.parameters() if p.requires_grad
        ]
        trained = trained or list(state)
        values = [v.values if isinstance(v, BlockState) else v for p in trained for v in state[p].values()]
        held = sum(local(value).nbytes for value in values if isinstance(value, Tensor))
        self._result.state_bytes_per_value = held / max(1, sum(local(p.detach()).numel() for p in trained))


def _enough_micro_batches(layout: Layout, count: int) -> int:
    """As many as reach the state that later ones only repeat."""
    if layout.pp == 1:  # a first, and one that adds to its gradients
        return min(count, 2)
    if layout.pipeline_schedule == "1f1b":
        return min(count, layout.pp + 2)
    in_even_rounds = layout.pipeline_schedule == "interleaved_1f1b" and count % layout.pp == 0
    return min(count, 3 * layout.pp) if in_even_rounds else count


def _places(index: int, count: int) -> list[int]:
    """A block's place from the start and from the end. The two end blocks are known only from their own end."""
    if index == 0:
        return [0]
    return [-1] if index == count - 1 else [index, index - count]
