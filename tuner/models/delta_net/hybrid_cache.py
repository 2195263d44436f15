"""The cache of a model with recurrent layers: their states, beside the attention layers' keys and values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tuner.core.decode_cache import TokenRange
from tuner.models.delta_net.segment_tree import SegmentTree
from tuner.models.kv_cache import SlotKVCache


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
    """A state can't be cut back to an earlier token. So a slot starts again from nothing, or from the shared prefix."""

    def __init__(self, slots: int, longest: int, device: torch.device) -> None:
        super().__init__(slots, longest, device)
        self._recurrences: dict[nn.Module, Recurrence] = {}
        self._prefix: dict[Tensor, Tensor] = {}  # by tensor of a recurrence, one slot's values after the shared prefix
        self._prefix_length = 0

    @property
    def singles(self) -> int:
        """How many of the first slots have one token at the start of this pass."""
        return self._singles

    def begin(self, runs: Sequence[TokenRange]) -> None:
        super().begin(runs)
        self._prompt_runs = runs[self._singles :]
        self._prompts: dict[int, Prompts] = {}
        for run in runs:
            if run.start == 0:
                for held in self._tensors():
                    held[run.slot] = 0
            elif run.start == self._prefix_length:
                for held, values in self._prefix.items():
                    held[run.slot] = values

    def share_prefix(self, length: int) -> None:
        super().share_prefix(length)
        self._prefix, self._prefix_length = {held: held[0].clone() for held in self._tensors()}, length

    def copy(self, source: int, destination: int | slice, length: int) -> None:
        super().copy(source, destination, length)
        for held in self._tensors():
            held[destination] = held[source]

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

    def _tensors(self) -> list[Tensor]:
        return [held for recurrence in self._recurrences.values() for held in recurrence]
