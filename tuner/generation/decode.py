"""Continuous batching: the slot of a finished answer goes to the next prompt at once, and nothing is padded."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from os.path import commonprefix

import torch

from tuner.core.batch import Batch, Segment
from tuner.core.decode_cache import TokenRange
from tuner.core.head import Head
from tuner.core.mesh import Axis
from tuner.core.model_inputs import PassContext
from tuner.core.stage import Stages
from tuner.generation.pipeline_pass import forward_through_stages
from tuner.generation.request import ActiveRequest, Request
from tuner.generation.sampling import Sampling
from tuner.generation.static_step import StaticStep, suits_static_steps
from tuner.parallel.context_parallel import make_inputs


@dataclass
class _Slot:
    request: ActiveRequest
    cached: int  # of its tokens


class DecodeLoop:
    """All the ranks of a replica learn the same tokens, so each takes the same decisions by itself."""

    def __init__(self, stages: Stages, sampling: Sampling, slots: int, tokens_a_pass: int) -> None:
        self._stages, self._sampling, self._slot_count, self._tokens_a_pass = stages, sampling, slots, tokens_a_pass
        self._mesh = replace(stages.mesh, cp=Axis())  # context-parallel ranks each have requests of their own
        self._token_multiple = stages.mesh.tp.size if stages.mesh.layout.sequence_parallel else 1
        # Past this length LongRoPE turns every token of a sequence another way, the earlier ones too.
        self._short_limit = stages.architecture.long_from or float("inf")

    def run(self, requests: Sequence[ActiveRequest], finished: Callable[[], object]) -> None:
        longest = max(request.max_length for request in requests)
        count = min(self._slot_count, len(requests))
        self._padding_slot = count
        spare_slots = 1 if self._token_multiple > 1 else 0
        self._cache = self._stages[0].new_cache(count + spare_slots, longest, self._mesh.device)
        self._static_step: StaticStep | None = None
        if suits_static_steps(self._stages):
            self._static_step = StaticStep(self._stages[0], self._mesh, self._cache, count)
        shared = self._share_prefix(requests) if len(requests) > 1 and longest <= self._short_limit else 0
        # Rows of like length come together, so that few keys are masked.
        waiting = deque(sorted(requests, key=lambda request: -request.length))
        slots = [_Slot(waiting.popleft(), shared) for _ in range(count)]
        while slots:
            self._advance(slots)
            for index in reversed(range(len(slots))):
                if not slots[index].request.done:
                    continue
                finished()
                if waiting:
                    slots[index] = _Slot(waiting.popleft(), shared)
                    continue
                last = slots.pop()
                if index < len(slots):
                    self._cache.copy(len(slots), index, last.cached)
                    slots[index] = last

    def _share_prefix(self, requests: Sequence[ActiveRequest]) -> int:
        """Compute once the tokens that open every prompt. They stay in each slot, for all who come to it."""
        shared = len(commonprefix([request.tokens[:-1] for request in requests]))  # noqa: RUF071
        for start in range(0, shared, self._tokens_a_pass):
            self._forward([(requests[0], TokenRange(0, start, min(shared, start + self._tokens_a_pass)))])
        self._cache.share_prefix(shared)
        return shared

    def _advance(self, slots: Sequence[_Slot]) -> None:
        """One pass. Prompts go first, so that the answers then move together, each pass reading the weights for all."""
        runs, room = [], self._tokens_a_pass
        for index, slot in enumerate(slots):
            if room and slot.request.length - slot.cached > 1:
                # Its last token is left for the pass that all make together.
                runs.append(TokenRange(index, slot.cached, min(slot.request.length - 1, slot.cached + room)))
                room -= runs[-1].stop - runs[-1].start
        for run in runs:
            slots[run.slot].cached = run.stop
        together = all(slot.request.length - slot.cached == 1 for slot in slots)
        singles = (
            [TokenRange(index, slot.cached, slot.cached + 1) for index, slot in enumerate(slots)] if together else []
        )
        if self._static_step and not runs:
            chosen = self._forward_static(self._static_step, [slot.request for slot in slots])
        else:  # a layer stores all of a pass's keys before any query reads, so a last token may come before its prompt
            chosen = self._forward([(slots[run.slot].request, run) for run in singles + runs], len(singles))
        for slot, (token, log_prob) in zip(slots, chosen, strict=False):
            slot.cached = 0 if slot.request.length == self._short_limit else slot.request.length
            slot.request.add(int(token), log_prob)

    def _forward_static(self, step: StaticStep, requests: Sequence[ActiveRequest]) -> list[list[float]]:
        logits = step.logits([each.tokens[-1] for each in requests], [each.length - 1 for each in requests])
        return self._choose(logits, requests).tolist()

    def _choose(self, logits: torch.Tensor, requests: Sequence[ActiveRequest]) -> torch.Tensor:
        """Each request's next token and its log-probability, [requests, 2]."""
        tokens, log_probs = self._sampling.choose(logits, [request.key for request in requests])
        return torch.stack([tokens.float(), log_probs], dim=1)  # fp32 holds ids up to 16 million exactly

    def _forward(self, runs: Sequence[tuple[ActiveRequest, TokenRange]], choices: int = 0) -> list[list[float]]:
        """The token that follows each of the first `choices` runs, with its log-probability."""
        # Sequence parallelism splits a pass's tokens evenly. The cache needs a slot for every token, padding too.
        if padding := -sum(run.stop - run.start for _, run in runs) % self._token_multiple:
            runs = [
                *runs,
                (ActiveRequest(Request(-1, [0] * padding, 0, ())), TokenRange(self._padding_slot, 0, padding)),
            ]
        lengths = [run.stop - run.start for _, run in runs]
        starts = accumulate([0, *lengths])
        targets = torch.arange(choices)
        batch = Batch(
            tokens=torch.tensor([token for request, run in runs for token in request.tokens[run.start : run.stop]]),
            position_ids=torch.tensor([position for _, run in runs for position in range(run.start, run.stop)]),
            segments=tuple(Segment(next(starts), length, -1, index) for index, length in enumerate(lengths)),
            target_positions=targets,
            target_tokens=targets,
            target_sequences=targets,
            target_rows=targets,
            row_ids=tuple(range(len(runs))),
            sequence_count=len(runs),
        )
        self._cache.begin([run for _, run in runs])
        context = PassContext(cache=self._cache, sequence_lengths=[request.length for request, _ in runs])
        inputs = make_inputs(batch, self._mesh, context)
        empty = torch.empty(choices, 2, device=self._mesh.device)

        def choose(logits: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
            return self._choose(logits, [runs[each][0] for each in index.tolist()])

        def score(head: Head) -> torch.Tensor:
            return head.map_logits(choose) if choices else empty

        return forward_through_stages(self._stages, inputs, score, empty).tolist()
