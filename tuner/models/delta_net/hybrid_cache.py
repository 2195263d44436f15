"""The cache of a model with recurrent layers: their states, beside the attention layers' keys and values."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tuner.core.decode_cache import Tier, TokenRange
from tuner.models.delta_net.segment_tree import SegmentTree
from tuner.models.kv_cache import SlotKVCache, swap_rows


class Recurrence(NamedTuple):
    """What one layer keeps of each slot's sequence."""

    states: Tensor  # [slots, value heads, key size, value size], in fp32
    tails: Tensor  # [slots, convolution width - 1, channels], the convolution's latest inputs


class Prompts:
    """A pass's runs of any length. Each continues the state and the tail of its slot."""

    def __init__(self, runs: Sequence[TokenRange], tail: int, device: torch.device) -> None:
        lengths, count = [run.stop - run.start for run in runs], len(runs)
        self.tree = SegmentTree(lengths, [-1 - number for number in range(count)], device)
        self.slots = self.tree.on_device(np.array([run.slot for run in runs]))
        # The convolution sees all the tails first, as the parents of the runs.
        self.with_tails = SegmentTree([*[tail] * count, *lengths], [*[-1] * count, *range(count)], device)
        starts = self.with_tails.starts
        own = [np.r_[starts[n] : starts[n + 1], starts[count + n] : starts[count + n + 1]] for n in range(count)]
        self.new_tails = self.tree.on_device(np.stack([each[len(each) - tail :] for each in own]))


class HybridCache(SlotKVCache):
    """A slot's recurrence starts from the state in which its parent's ended."""

    def __init__(self, tiers: Sequence[Tier], device: torch.device) -> None:
        super().__init__(tiers, device)
        self._recurrences: dict[nn.Module, Recurrence] = {}
        self._slots = len(self._table.contents)
        self._advances = torch.zeros(tiers[0].slots, dtype=torch.bool, device=device)
        self.advances: Tensor | None = None  # in a static pass, [singles]: whose state moves on. Otherwise all do

    @property
    def singles(self) -> int:
        """How many of the first slots have one token at the start of this pass."""
        return self._singles

    def swap(self, first: int, second: int) -> None:
        super().swap(first, second)
        for held in self._tensors():
            swap_rows(held, first, second)

    def begin(self, runs: Sequence[TokenRange]) -> None:
        super().begin(runs)
        self._prompt_runs, self.advances = runs[self._singles :], None
        self._prompts: dict[int, Prompts] = {}

    def place_static(self, positions: Sequence[int], width: int) -> Hashable:
        self.advances = self._advances[:width].copy_(torch.arange(width) < len(positions))
        return super().place_static(positions, width)

    @contextmanager
    def trial(self) -> Iterator[None]:
        advances = self._advances.clone()
        self._advances.zero_()
        try:
            yield
        finally:
            self._advances.copy_(advances)

    def recurrence(self, layer: nn.Module, state_shape: Sequence[int], tail: int, x: Tensor) -> Recurrence:
        """`x` is the convolution's input, [tokens, channels]."""
        if layer not in self._recurrences:
            states = x.new_zeros(self._slots, *state_shape, dtype=torch.float32)
            self._recurrences[layer] = Recurrence(states, x.new_zeros(self._slots, tail, x.shape[1]))
        return self._recurrences[layer]

    def prompts(self, tail: int) -> Prompts:
        if tail not in self._prompts:
            self._prompts[tail] = Prompts(self._prompt_runs, tail, self._device)
        return self._prompts[tail]

    def _fill(self, runs: Sequence[TokenRange]) -> None:
        super()._fill(runs)
        for run in runs:
            parent, start, _ = self._table.contents[run.slot]
            if run.start == start:
                for held in self._tensors():
                    held[run.slot] = 0 if parent is None else held[parent]

    def _tensors(self) -> list[Tensor]:
        return [held for recurrence in self._recurrences.values() for held in recurrence]
