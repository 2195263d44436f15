"""Continuous batching: the slot of a finished answer goes to the next prompt at once, and nothing is padded."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch

from tuner.core.batch import Batch, Segment
from tuner.core.decode_cache import Tier, TokenRange
from tuner.core.head import Head
from tuner.core.images import ImageSpan
from tuner.core.mesh import Axis
from tuner.core.model_inputs import PassContext
from tuner.generation.memory import Capacity
from tuner.generation.pipeline_pass import forward_through_stages
from tuner.generation.prompt_tree import Prefix, PromptTree, shared_length
from tuner.generation.request import ActiveRequest, Request
from tuner.generation.sampling import Sampling
from tuner.generation.static_step import StaticStep, suits_static_steps
from tuner.parallel.context_parallel import make_inputs


@dataclass(eq=False)
class _Slot:
    """A slot of the cache, with a request's own tokens or with a prefix of several."""

    number: int
    request: ActiveRequest
    parent: "_Slot | None"
    cached: int  # the position up to which it is filled
    prefix: Prefix | None = None  # that it holds

    @property
    def prompt_stop(self) -> int:
        """Where its prefill ends. A request's last token is left for the pass that all make together."""
        return self.prefix.stop if self.prefix else self.request.length - 1

    @property
    def next_to_fill(self) -> "_Slot | None":
        """The earliest of its ancestors and itself whose prefill has not ended."""
        earlier = self.parent.next_to_fill if self.parent else None
        return earlier or (self if self.cached < self.prompt_stop else None)


class DecodeLoop:
    """All the ranks of a replica learn the same tokens, so each takes the same decisions by itself.

    The running requests have the first slots. A finished one trades places with the last of them, and stays in the
    cache until a waiting request takes its slot.
    """

    def __init__(self, requests: Sequence[ActiveRequest], sampling: Sampling, capacity: Capacity) -> None:
        stages = capacity.stages
        self._stages, self._sampling, self._capacity = stages, sampling, capacity
        self._mesh = replace(stages.mesh, cp=Axis())  # context-parallel ranks each have requests of their own
        self._token_multiple = stages.mesh.tp.size if stages.mesh.layout.sequence_parallel else 1
        # Past this length LongRoPE turns every token of a sequence another way, the earlier ones too.
        self._short_limit = limit = stages.architecture.long_from or float("inf")
        turn_alike = all(each.max_length <= limit for each in requests) or all(each.length > limit for each in requests)
        self._tree = PromptTree(requests, may_share=turn_alike)
        self._tiers = self._tree.tiers(self._capacity.most_slots(len(requests), self._tree.tiers))
        own, groups, common = (tier.slots for tier in self._tiers)
        self._common_slot, self._padding_slot = own + groups, own + groups + common
        self._free_group_slots = list(range(own, own + groups))
        self._prefix_slots: dict[Prefix, _Slot] = {}
        padding = [Tier(1, self._token_multiple)] if self._token_multiple > 1 else []
        self._cache = self._stages[0].new_cache([*self._tiers, *padding], self._mesh.device)
        self._waiting = deque(self._tree.requests)
        self._slots: list[_Slot] = []
        self._running = 0  # of the first slots
        self._has_grids = any(each.has_grids for each in requests)
        if pictures := [span.picture for each in self._waiting for span in each.request.images]:
            pictures[0].store.expect(pictures)

    def resume(self, requests: Sequence[ActiveRequest], sampling: Sampling, capacity: Capacity) -> bool:
        """Go on from the cache, if each request is a later turn of one that it still holds, and they fit in it."""
        held = {slot.request.key[:2]: slot for slot in self._slots}
        if self._running or len(self._tree.requests) > len(self._slots) or self._stages.architecture.long_from:
            return False
        turns = {}
        for request in requests:
            slot = held.pop(request.key[:2], None)
            if slot is None or shared_length([slot.request, request]) < slot.cached:
                return False
            turns[slot] = request
        tokens = max(request.max_length - (slot.parent.cached if slot.parent else 0) for slot, request in turns.items())
        tiers = [Tier(len(self._slots), max(tokens, self._tiers[0].tokens)), *self._tiers[1:]]
        if not capacity.holds(tiers):
            return False
        self._sampling, self._capacity, self._tiers = sampling, capacity, tiers
        self._cache.widen(tiers[0].tokens)
        for slot in sorted(turns, key=lambda slot: slot.number):
            slot.request = turns[slot]
            self._swap(slot.number, self._running)
            self._running += 1
        return True

    def run(self, finished: Callable[[], object]) -> None:
        """Until all its requests are done."""
        step = None
        if suits_static_steps(self._stages):
            step = StaticStep(self._stages[0], self._mesh, self._cache, self._tiers[0].slots, self._has_grids)
        while self._running or self._waiting:
            while self._running < self._tiers[0].slots and self._admit(self._running):
                self._running += 1
            self._advance(step)
            for slot in self._slots[self._running - 1 :: -1]:
                if slot.request.done:
                    finished()
                    self._release(slot)

    def _admit(self, number: int) -> bool:
        """Give that slot to the next request, unless none waits or there is no slot yet for its group's prefix."""
        if not self._waiting:
            return False
        prefix = self._tree.prefixes[self._waiting[0]]
        if prefix is not self._tree.common and prefix not in self._prefix_slots and not self._free_group_slots:
            return False
        self._slots[number : number + 1] = [self._assign(number, self._waiting.popleft(), prefix)]
        return True

    def _assign(self, number: int, request: ActiveRequest, after: Prefix | None) -> _Slot:
        """Empty a slot for the tokens after that prefix, which gets a slot too if it has none."""
        if after and after not in self._prefix_slots:
            own = self._common_slot if after is self._tree.common else self._free_group_slots.pop(0)
            self._prefix_slots[after] = replace(self._assign(own, after.request, after.parent), prefix=after)
        parent = self._prefix_slots[after] if after else None
        slot = _Slot(number, request, parent, after.stop if after else 0)
        self._cache.assign(number, parent.number if parent else None, slot.cached)
        return slot

    def _release(self, slot: _Slot) -> None:
        group = slot.parent
        if group and group.prefix and group.prefix is not self._tree.common:
            group.prefix.users -= 1
            if not group.prefix.users:
                self._free_group_slots.append(group.number)
        if not self._admit(slot.number):
            self._running -= 1
            self._swap(slot.number, self._running)

    def _swap(self, first: int, second: int) -> None:
        if first != second:
            slots = self._slots
            slots[first], slots[second] = slots[second], slots[first]
            slots[first].number, slots[second].number = first, second
            self._cache.swap(first, second)

    def _advance(self, step: StaticStep | None) -> None:
        """One pass. Prompts go first, so that the answers then move together, each pass reading the weights for all."""
        running = self._slots[: self._running]
        runs = self._prompt_runs(running)
        for slot, run in runs.items():
            slot.cached = run.stop
        # A recurrence starts from its parent's last state, which an earlier pass must have left.
        together = not any(slot.prefix for slot in runs) and not any(slot.next_to_fill for slot in running)
        requests = [slot.request for slot in running] if together else []
        if step and not runs:
            chosen = self._forward_static(step, requests)
        else:  # a layer stores all of a pass's keys before any query reads, so a last token may come before its prompt
            singles = [(each, TokenRange(n, each.length - 1, each.length)) for n, each in enumerate(requests)]
            chosen = self._forward([*singles, *((slot.request, run) for slot, run in runs.items())], len(singles))
        for slot, (token, log_prob) in zip(running, chosen, strict=False):
            slot.cached = slot.request.length
            if slot.cached == self._short_limit:
                slot.cached = 0
                self._cache.assign(slot.number, None, 0)
            slot.request.add(int(token), log_prob)

    def _prompt_runs(self, running: Sequence[_Slot]) -> dict[_Slot, TokenRange]:
        """As much prefill as one pass takes, and the rest of a picture that it has begun."""
        runs, room = {}, self._capacity.tokens_a_pass
        for slot in (each.next_to_fill for each in running):
            if slot and room > 0 and slot not in runs:
                stop = min(slot.prompt_stop, slot.cached + room)
                span = slot.request.span_across(stop)
                runs[slot] = TokenRange(slot.number, slot.cached, span.stop if span else stop)
                room -= runs[slot].stop - slot.cached
        return runs

    def _forward_static(self, step: StaticStep, requests: Sequence[ActiveRequest]) -> list[list[float]]:
        tokens, positions = [each.tokens[-1] for each in requests], [each.length - 1 for each in requests]
        lags = [each.rope_lag for each in requests]
        logits = step.logits(tokens, positions, lags, unfinished=len(requests) + len(self._waiting))
        return self._choose(logits, requests).tolist()

    def _choose(self, logits: torch.Tensor, requests: Sequence[ActiveRequest]) -> torch.Tensor:
        """Each request's next token and its log-probability, [requests, 2]."""
        tokens, log_probs = self._sampling.choose(logits, [request.key for request in requests])
        return torch.stack([tokens.float(), log_probs], dim=1)  # fp32 holds ids up to 16 million exactly

    def _forward(self, runs: Sequence[tuple[ActiveRequest, TokenRange]], choices: int = 0) -> list[list[float]]:
        """The token that follows each of the first `choices` runs, with its log-probability."""
        # Sequence parallelism splits a pass's tokens evenly. The cache needs a slot for every token, padding too.
        if padding := -sum(run.stop - run.start for _, run in runs) % self._token_multiple:
            self._cache.assign(self._padding_slot, None, 0)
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
            images=_images_in(runs),
            rope_positions=_rope_positions(runs) if self._has_grids else None,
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


def _images_in(runs: Sequence[tuple[ActiveRequest, TokenRange]]) -> tuple[ImageSpan, ...]:
    """By their places in the runs' tokens, end to end."""
    starts = accumulate((run.stop - run.start for _, run in runs), initial=0)
    return tuple(
        span.shifted(start - run.start)
        for (request, run), start in zip(runs, starts, strict=False)
        for span in request.request.images
        if run.start <= span.start < run.stop
    )


def _rope_positions(runs: Sequence[tuple[ActiveRequest, TokenRange]]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([request.rope_positions(run.start, run.stop) for request, run in runs]))
