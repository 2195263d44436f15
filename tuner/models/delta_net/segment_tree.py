"""Which token follows which in a micro-batch, in the forms that a convolution and a chunked recurrence need."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Windows(NamedTuple):
    """The convolution windows that reach back past the start of their segment."""

    last: Tensor  # [windows], the token that each ends with
    tokens: Tensor  # [windows, width], oldest first
    present: Tensor  # [windows, width, 1], false before the start of a sequence


class ChunkGroup(NamedTuple):
    """Chunks that are computed together. Each follows a chunk of an earlier wave or group, or an initial state."""

    chunks: slice  # among all of the micro-batch's
    waves: list[slice]  # among this group's
    sources: Tensor  # [chunks], the state that each starts from. The initial states are numbered before the chunks'
    tokens: Tensor  # [chunks, chunk size]. A short chunk repeats its last token
    is_padding: Tensor  # [chunks, chunk size], true for those repeats


class Chunks(NamedTuple):
    groups: list[ChunkGroup]
    total: int
    final_states: Tensor  # [segments], the number of the state after each segment


class Level(NamedTuple):
    """The segments at one depth of the tree."""

    tokens: Tensor  # [tokens of all of them]
    cu_seqlens: Tensor  # [segments + 1]
    parents: Tensor  # [segments], among those of the level above


class SegmentTree:
    """Segments of one token or more, end to end. Each continues its parent, an earlier segment, where that ends.

    A segment whose parent is -1 starts from the first of the initial states, -2 from the second, and so on.
    """

    def __init__(self, lengths: Sequence[int], parents: Sequence[int], device: torch.device) -> None:
        self.lengths, self.parents, self.device = lengths, parents, device
        self.starts = [0, *accumulate(lengths)]
        self.initial_count = -min(parents)
        self._windows: dict[int, Windows] = {}
        self._chunks: dict[tuple[int, int], Chunks] = {}

    def windows(self, width: int) -> Windows:
        if width not in self._windows:
            rows: list[list[int]] = []
            tails: list[list[int]] = []  # for each segment, the last tokens of its sequence so far
            for start, length, parent in zip(self.starts, self.lengths, self.parents, strict=False):
                before = tails[parent] if parent >= 0 else [-1] * (width - 1)
                opening = [*before, *range(start, start + min(length, width - 1))]
                rows += [opening[first : first + width] for first in range(len(opening) - width + 1)]
                tails.append([*before, *range(start, start + length)[-width:]][min(length, width) :])
            tokens = np.array(rows, np.int64).reshape(-1, width)
            last, present = tokens[:, -1].copy(), tokens >= 0
            parts = last, np.where(present, tokens, last[:, None]), present[..., None]
            self._windows[width] = Windows(*map(self.on_device, parts))
        return self._windows[width]

    def chunks(self, size: int, at_once: int) -> Chunks:
        """Each segment cut into chunks of `size` tokens, in groups of at most `at_once` chunks."""
        if (size, at_once) not in self._chunks:
            self._chunks[size, at_once] = self._cut(size, at_once)
        return self._chunks[size, at_once]

    @cached_property
    def levels(self) -> list[Level]:
        """The segments without a parent, then their children, and so on."""
        levels: list[Level] = []
        above: dict[int, int] = {}  # the place of each segment in the last level
        members = [segment for segment, parent in enumerate(self.parents) if parent < 0]
        while members:
            tokens = np.concatenate([np.arange(self.starts[each], self.starts[each + 1]) for each in members])
            cu_seqlens = np.cumsum([0, *(self.lengths[each] for each in members)])
            parents = np.array([above.get(self.parents[each], 0) for each in members])
            levels.append(Level(*map(self.on_device, (tokens, cu_seqlens, parents))))
            above = {segment: place for place, segment in enumerate(members)}
            members = [segment for segment, parent in enumerate(self.parents) if parent in above]
        return levels

    def on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def _cut(self, size: int, at_once: int) -> Chunks:
        rows: list[tuple[int, int, int, int]] = []  # a chunk's wave, the chunk before it, its start and its limit
        last_chunks: list[int] = []
        for start, stop, parent in zip(self.starts, self.starts[1:], self.parents, strict=False):
            before = last_chunks[parent] if parent >= 0 else parent
            for first in range(start, stop, size):
                rows.append((rows[before][0] + 1 if before >= 0 else 0, before, first, stop))
                before = len(rows) - 1
            last_chunks.append(before)

        order = np.argsort([wave for wave, *_ in rows], kind="stable")
        waves, befores, firsts, stops = np.array(rows, np.int64)[order].T
        state_after = self.initial_count + np.argsort(order)
        sources = self.on_device(np.where(befores >= 0, state_after[befores.clip(0)], -1 - befores))
        positions = firsts[:, None] + np.arange(size)
        tokens = self.on_device(np.minimum(positions, stops[:, None] - 1))
        is_padding = self.on_device(positions >= stops[:, None])

        groups = []
        for first in range(0, len(rows), at_once):
            own = slice(first, min(first + at_once, len(rows)))
            bounds = [0, *accumulate(len(list(same)) for _, same in groupby(waves[own]))]
            own_waves = list(map(slice, bounds, bounds[1:]))
            groups.append(ChunkGroup(own, own_waves, sources[own], tokens[own], is_padding[own]))
        return Chunks(groups, len(rows), self.on_device(state_after[last_chunks]))
