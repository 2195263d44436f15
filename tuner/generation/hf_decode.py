"""Generating with a model that transformers runs: its own loop and caches, on our weights and our choice of tokens."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.stage import Stages
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling
from tuner.models.fallback_plain import plain_model
from tuner.parallel.context_parallel import make_inputs


class HFDecodeLoop:
    def __init__(self, stages: Stages, sampling: Sampling, slots: int, tokens_a_pass: int) -> None:
        self._stages, self._sampling, self._slots, self._tokens_a_pass = stages, sampling, slots, tokens_a_pass

    def run(self, requests: Sequence[Request], finished: Callable[[], object]) -> None:
        with plain_model(self._stages[0], make_inputs(Batch.from_rows([]), self._stages.mesh)) as model:
            for batch in self._batches(requests):
                self._generate(model, batch)
                for _ in batch:
                    finished()

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """A finished row goes on being computed, so no row may keep another going past the model's positions."""
        limit = self._stages.source.architecture.max_positions
        batch: list[Request] = []
        for request in sorted(requests, key=lambda request: -len(request.prompt)):
            width = len(batch[0].prompt) if batch else 0
            full = len(batch) == self._slots or (len(batch) + 1) * width > self._tokens_a_pass
            if batch and (full or width + request.max_new_tokens > limit):
                yield batch
                batch = []
            batch.append(request)
        yield batch

    def _generate(self, model: Any, batch: Sequence[Request]) -> None:
        from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

        width, device = len(batch[0].prompt), self._stages.mesh.device
        tokens = torch.tensor([[0] * (width - len(each.prompt)) + each.prompt for each in batch], device=device)
        mask = torch.tensor([[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in batch])

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            chosen = self._sampling.choose(logits, [request.key for request in batch])
            for request, token in zip(batch, chosen.tolist(), strict=True):
                if not request.done:
                    request.add(token)
            return torch.zeros_like(logits).scatter_(1, chosen[:, None], 1)

        def done(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([request.done for request in batch], device=device)

        # With no end token of its own, transformers stops a row only when `done` says so.
        model.generation_config = GenerationConfig(
            max_new_tokens=max(each.max_new_tokens for each in batch), pad_token_id=0
        )
        model.generate(
            input_ids=tokens,
            attention_mask=mask.to(device),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([done]),
        )
