"""The reference of `grpo.beta`: the model that the run starts from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.head import Head
from tuner.core.params import Shard
from tuner.core.stage import Stages
from tuner.objectives.grpo import log_probs_of, tempered
from tuner.parallel.fsdp import release_weights
from tuner.training.forward_pass import forward_only, inference, with_dummy_batches


class Reference:
    """A copy of this rank's shards of what is trained, which takes their place for a pass.

    So it needs no second model: with LoRA it is as small as the adapter, and it has whatever the recipe changed.
    """

    def __init__(self, stages: Stages, temperature: float) -> None:
        stages.record("Rollouts", before="Run")  # which replaces the starting weights with a checkpoint's
        self._stages, self._temperature = stages, temperature
        self._shards = [shard for shard in stages.shards if shard.parameter.requires_grad or shard.spec.is_buffer]
        self._starting_values = [self._as_computed(shard) for shard in self._shards]

    def log_probs(self, batches: Sequence[Batch]) -> list[Tensor | None]:
        """Of each batch's targets, at the temperature; None on ranks without the last stage. Collective."""

        def read(head: Head, batch: Batch) -> Tensor:
            if self._temperature == 1:
                return head.log_probs()
            return head.map_logits(
                lambda logits, index: log_probs_of(tempered(logits, self._temperature), head.tokens[index])
            )

        with self._in_place(), inference(self._stages):
            return forward_only(self._stages, with_dummy_batches(batches, self._stages), read)[: len(batches)]

    def _as_computed(self, shard: Shard) -> Tensor:
        """Under `mixed`, a pass rounds a weight to bf16 anyway."""
        exact = shard.spec.is_buffer or shard.spec.always_fp32
        return shard.view(shard.parameter).to(torch.float32 if exact else self._stages.compute_dtype, copy=True)

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        """The trained values wait meanwhile in the room that the gradients have left."""
        release_weights(self._stages)
        views = [shard.view(shard.parameter) for shard in self._shards]
        trained = [view.clone() for view in views]
        try:
            for view, values in zip(views, self._starting_values, strict=True):
                view.copy_(values)
            yield
        finally:
            for view, values in zip(views, trained, strict=True):
                view.copy_(values)
