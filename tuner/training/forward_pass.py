"""Micro-batches through a model, on any layout: what training, validation, DPO's reference and a teacher share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from tuner.config.schema import Config
from tuner.core.batch import Batch
from tuner.core.head import Head
from tuner.core.layer_spec import Feature
from tuner.core.model_inputs import ModelInputs
from tuner.core.stage import Stages
from tuner.data.sampler import Sampler
from tuner.parallel.context_parallel import make_inputs
from tuner.parallel.executors import PipelineExecutor, PlainExecutor
from tuner.parallel.fsdp import release_weights

T = TypeVar("T")


def executor_for(stages: Stages, cfg: Config) -> PlainExecutor:
    executor = PipelineExecutor if stages.mesh.pp.size > 1 else PlainExecutor
    return executor(stages, keep_weights=not cfg.fsdp_reshard_after_forward)


def settle(stages: Stages, sampler: Sampler, teacher: Stages | None = None) -> None:
    """What depends on both the model and the rows, before the first pass."""
    if stages.has_dropout:
        sampler.batcher.keep_rows_apart("dropout gives each of them other values")
    for name, model in [("model", stages), ("teacher", teacher)]:  # the sampler knows only the model's source
        if model and (why := model.architecture.why_not(Feature.SHARED_PREFIXES)):
            sampler.batcher.keep_rows_apart(f"the {name} {why}")
        elif model and model.architecture.long_from not in (None, sampler.data.architecture.long_from):
            sampler.batcher.keep_rows_apart(f"the {name}'s LongRoPE depends on each row's length")


def is_reporting_rank(stages: Stages) -> bool:
    """The ranks of a TP, CP or pipeline group have the same rows, so one speaks for each group."""
    return stages[-1].is_last and stages.mesh.tp.rank == 0 and stages.mesh.cp.rank == 0


def with_dummy_batches(batches: Sequence[Batch], executor: PlainExecutor, busiest: int) -> list[Batch]:
    """Empty micro-batches keep this rank in every collective that the busiest one, with `busiest`, makes."""
    return [*batches, *(Batch.from_rows([]) for _ in range(executor.micro_batch_count(busiest) - len(batches)))]


@contextmanager
def inference(stages: Stages) -> Iterator[None]:
    """Without dropout and without gradients."""
    modes = [(module, module.training) for _, module in stages.named_modules()]
    for stage in stages:
        stage.eval()
    with torch.no_grad():
        yield
    release_weights(stages)
    for module, training in modes:
        module.training = training


@torch.no_grad()
def read_heads(
    stages: Stages, executor: PlainExecutor, batches: Sequence[Batch], read: Callable[[Head], T]
) -> list[tuple[Batch, T]]:
    """A forward pass over batches that include the dummy ones. Only the last stage gets what `read` returns."""
    results = []

    def inputs_of(batch: Batch) -> ModelInputs:
        def score(head: Head) -> Tensor:
            if batch.target_count:
                results.append((batch, read(head)))
            return torch.zeros((), device=stages.mesh.device)

        inputs = make_inputs(batch, stages.mesh)
        inputs.score = score
        return inputs

    executor.run([inputs_of(batch) for batch in batches])
    return results
