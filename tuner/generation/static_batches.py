"""Generating one fixed batch of prompts after another, for a model without continuous batching."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from tuner.core.decode_cache import Tier
from tuner.generation.memory import Capacity
from tuner.generation.request import ActiveRequest
from tuner.generation.sampling import Sampling


class StaticBatchLoop:
    def __init__(self, requests: Sequence[ActiveRequest], sampling: Sampling, capacity: Capacity) -> None:
        self._requests, self._sampling = requests, sampling
        self._stages, self._tokens_a_pass = capacity.stages, capacity.tokens_a_pass
        longest = max(request.max_length for request in requests)
        self._slots = capacity.most_slots(len(requests), lambda slots: [Tier(slots, longest)])

    def run(self, finished: Callable[[], object]) -> None:
        for batch in self._batches(self._requests):
            longest = max(request.max_length - request.length for request in batch)
            self._stages[0].generate_batch(
                [list(request.tokens) for request in batch], longest, partial(self._choose, batch)
            )
            for _ in batch:
                finished()

    def _batches(self, requests: Sequence[ActiveRequest]) -> Iterator[list[ActiveRequest]]:
        """A finished row goes on being computed, so no row may keep another going past the model's positions."""
        limit = self._stages.architecture.max_positions
        batch: list[ActiveRequest] = []
        for request in sorted(requests, key=lambda request: -request.length):
            width = batch[0].length if batch else 0
            full = len(batch) == self._slots or (len(batch) + 1) * width > self._tokens_a_pass
            if batch and (full or width + request.max_length - request.length > limit):
                yield batch
                batch = []
            batch.append(request)
        yield batch

    def _choose(self, batch: Sequence[ActiveRequest], logits: Tensor) -> tuple[Tensor, list[bool]]:
        chosen, log_probs = self._sampling.choose(logits, [request.key for request in batch])
        for request, token, log_prob in zip(batch, chosen.tolist(), log_probs.tolist(), strict=True):
            if not request.done:
                request.add(token, log_prob)
        return chosen, [request.done for request in batch]
