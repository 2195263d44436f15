"""The keys and values of the sequences that are being generated."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuner.core.decode_cache import Tier, TokenRange
from tuner.core.model_inputs import Spans
from tuner.models.attention_kernels import attend, eager_attention
from tuner.models.cache_slots import Contents, SlotTable, TierReaders
from tuner.models.single_queries import SingleQueries, TierView

_ROOM_STEP = 64  # tokens


class _LayerMemory:
    """One layer's keys and values. It is allocated once, and the host takes pages only for the room that is in use."""

    def __init__(self, tiers: Sequence[Tier], k: Tensor) -> None:
        _, self.heads, head_dim = k.shape
        sizes = [tier.slots * self.heads * tier.tokens for tier in tiers]
        self.whole = k.new_empty(2, sum(sizes), head_dim)
        self.keys, self.values = self.whole
        # For each tier, its keys and its values: [slots, KV heads, tokens, head_dim].
        self.tiers = [
            part.unflatten(1, (tier.slots, self.heads, tier.tokens)).unbind()
            for tier, part in zip(tiers, self.whole.split(sizes, dim=1), strict=True)
        ]
        self.whole[:, sizes[0] :] = 0  # what a mask hides is still multiplied
        self.room = 0  # of the first tier's slots, which is cleared

    def clear_up_to(self, room: int) -> None:
        if room > self.room:
            for held in self.tiers[0]:
                held[:, :, self.room : room] = 0
            self.room = room

    def with_tiers(self, tiers: Sequence[Tier]) -> "_LayerMemory":
        """A copy whose first tier has longer slots."""
        wider = _LayerMemory(tiers, self.whole.new_empty(0, self.heads, self.whole.shape[2]))
        for number, (old, new) in enumerate(zip(self.tiers, wider.tiers, strict=True)):
            used = slice(None if number else self.room)
            for source, destination in zip(old, new, strict=True):
                destination[:, :, used] = source[:, :, used]
        wider.room = self.room
        return wider


class SlotKVCache:
    """A `DecodeCache`. A pass has one token for each of the first slots, and then runs of any length, for prompts."""

    def __init__(self, tiers: Sequence[Tier], device: torch.device) -> None:
        self._table, self._device = SlotTable(tiers), device
        self._layers: dict[Hashable, _LayerMemory] = {}
        self._room = 0  # how much of the first tier's slots is in use
        self._static_shapes: Hashable = None
        self._static_seats: dict[int, int] = {}  # by tier. They only grow, so that the shapes seldom change
        self._static_values = torch.empty(0)

    def assign(self, slot: int, parent: int | None, start: int) -> None:
        self._table.contents[slot] = Contents(parent, start, start)

    def swap(self, first: int, second: int) -> None:
        contents, length = self._table.contents, max(self._table.length(first), self._table.length(second))
        contents[first], contents[second] = contents[second], contents[first]
        for memory in self._layers.values():
            for held in memory.tiers[0]:
                swap_rows(held[:, :, :length], first, second)

    def widen(self, tokens: int) -> None:
        tiers = self._table.tiers
        if tokens > tiers[0].tokens:
            tiers[0] = tiers[0]._replace(tokens=tokens)
            for key, memory in self._layers.items():
                self._layers[key] = memory.with_tiers(tiers)

    def begin(self, runs: Sequence[TokenRange]) -> None:
        table, slots = self._table, self._table.tiers[0].slots
        self._fill(runs)
        is_single = (run.slot == n < slots and run.stop - run.start == 1 for n, run in enumerate(runs))
        self._singles = next((n for n, single in enumerate(is_single) if not single), len(runs))
        self._addresses = {"new": self._on_device(table.addresses(runs))}
        self._indices: dict[tuple[str, int], Tensor] = {}
        if self._singles:
            readers = table.readers(self._singles, self._singles)
            self._queries = SingleQueries([self._view(each, readers[0].stops - 1) for each in readers])
        if prompts := runs[self._singles :]:
            seen = [part for run in prompts for part in table.history(run)]
            self._addresses["seen"] = self._on_device(table.addresses(seen))
            lengths = [run.stop - run.start for run in prompts], [run.stop for run in prompts]
            self._spans = Spans.of(*lengths, self._device)

    def place_static(self, positions: Sequence[int], width: int) -> Hashable:
        table = self._table
        runs = [TokenRange(slot, position, position + 1) for slot, position in enumerate(positions)]
        self._fill(runs)
        # Padding is stored after what its slot holds, which a later turn may still need.
        runs += [TokenRange(n, stop, stop + 1) for n, (_, _, stop) in enumerate(table.contents[:width])][len(runs) :]
        readers = table.readers(len(positions), width)
        arrays = [table.addresses(runs), *(array for each in readers for array in self._static_arrays(each))]
        shapes = self._room, table.tiers[0], *(each.tier for each in readers), *(array.shape for array in arrays)
        values = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
        if shapes != self._static_shapes:
            self._static_shapes, self._static_values = shapes, torch.empty_like(values, device=self._device)
        parts = self._static_values.copy_(values).split([array.size for array in arrays])
        tensors = iter(part.view(array.shape) for part, array in zip(parts, arrays, strict=True))
        self._singles, self._addresses = width, {"new": next(tensors)}
        self._static_views = [TierView(0, range(width), self._room, 0, next(tensors), next(tensors))]
        for each in readers[1:]:
            slots, tokens = table.tiers[each.tier]
            self._static_views.append(TierView(each.tier, range(slots), tokens, 0, *(next(tensors) for _ in range(4))))
        return shapes

    def begin_static(self) -> None:
        self._indices, self._queries = {}, SingleQueries(self._static_views)

    def trial(self) -> AbstractContextManager[None]:
        """A repeated pass stores the same keys in the same places."""
        return nullcontext()

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if (memory := self._layers.get(layer.cache_key)) is None:
            memory = self._layers[layer.cache_key] = _LayerMemory(self._table.tiers, k)
        memory.clear_up_to(self._room)
        new = self._index("new", memory.heads)
        memory.keys[new], memory.values[new] = k, v
        singles, cap, sinks = self._singles, layer.spec.softcap, layer.own_sinks(q.shape[1])
        if singles == len(q):
            return self._queries.attend(layer, q, memory.tiers, sinks)
        index = self._index("seen", memory.heads)
        seen = q[singles:], memory.keys[index], memory.values[index]
        settings = self._spans, layer.scale, layer.window
        is_plain = not cap and sinks is None
        mixed = attend(*seen, *settings) if is_plain else eager_attention(*seen, *settings, cap, None, sinks)
        return torch.cat([self._queries.attend(layer, q[:singles], memory.tiers, sinks), mixed]) if singles else mixed

    def keys_of(self, layer: Any, parts: Sequence[tuple[int, range]]) -> tuple[Tensor, Tensor]:
        memory, starts = self._layers[layer.cache_key], np.cumsum([0, *self._spans.key_lengths])
        seen = self._index("seen", memory.heads)
        index = torch.cat([seen[starts[run - self._singles] :][part.start : part.stop] for run, part in parts])
        return memory.keys[index], memory.values[index]

    def _fill(self, runs: Sequence[TokenRange]) -> None:
        """Note that the next pass computes these."""
        table, (slots, most) = self._table, self._table.tiers[0]
        table.fill(runs)
        if (tokens := max((table.length(run.slot) for run in runs if run.slot < slots), default=0)) > self._room:
            self._room = min(most, tokens + max(_ROOM_STEP, tokens // 2))

    def _view(self, readers: TierReaders, positions: np.ndarray) -> TierView:
        """No more of the tier than its readers need."""
        reads = readers.rows >= 0
        rows = range(readers.rows[reads].min(), readers.rows.max() + 1)
        length, nearest = int((readers.stops - readers.starts).max()), int((positions - readers.starts)[reads].min())
        arrays = readers.starts, readers.stops, *(readers.seating(rows, 1) if readers.tier else ())
        return TierView(readers.tier, rows, length, nearest, *map(self._on_device, arrays))

    def _static_arrays(self, readers: TierReaders) -> list[np.ndarray]:
        """Of a `TierView` of the whole tier."""
        if not readers.tier:
            return [readers.starts, readers.stops]
        rows, width = range(self._table.tiers[readers.tier].slots), len(readers.rows)
        tokens, seats = readers.seating(rows, min(width, self._static_seats.get(readers.tier, 1)))
        self._static_seats[readers.tier] = tokens.shape[1]
        return [readers.starts, readers.stops, tokens, seats]

    def _index(self, name: str, heads: int) -> Tensor:
        """Where the `new` or the `seen` tokens are in a layer's keys or values, [tokens, KV heads]."""
        if (name, heads) not in self._indices:
            before, room, place = self._addresses[name][:, :, None]
            self._indices[name, heads] = before * heads + place + room * torch.arange(heads, device=self._device)
        return self._indices[name, heads]

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)


def swap_rows(tensor: Tensor, first: int, second: int) -> None:
    tensor[first], tensor[second] = tensor[second].clone(), tensor[first].clone()
