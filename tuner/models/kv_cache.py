"""The keys and values of the sequences that are being generated, each in a slot of its own."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuner.core.decode_cache import TokenRange
from tuner.core.model_inputs import Spans
from tuner.models.attention_kernels import attend, eager_attention, softmax_with_sinks

_ROOM_STEP = 64  # tokens


class SlotKVCache:
    """A `DecodeCache`. A pass has one token for each of the first slots, and then runs of any length, for prompts."""

    def __init__(self, slots: int, longest: int, device: torch.device) -> None:
        self._slots, self._longest, self._device = slots, longest, device
        self._layers: dict[Hashable, Tensor] = {}  # [keys or values, slot, KV head, position, head_dim]
        self._room = 0

    def begin(self, runs: Sequence[TokenRange]) -> None:
        self.reserve(max(run.stop for run in runs))
        self._places = self._index(runs)
        self._singles = next((n for n, run in enumerate(runs) if run.slot != n or run.stop - run.start > 1), len(runs))
        stops = [run.stop for run in runs[: self._singles]]
        self._shortest, self._widest = min(stops, default=0), max(stops, default=0)
        self._masks: dict[int | None, Tensor] = {}
        if prompts := runs[self._singles :]:
            self._history = self._index([TokenRange(run.slot, 0, run.stop) for run in prompts])
            lengths = [run.stop - run.start for run in prompts], [run.stop for run in prompts]
            self._spans = Spans.of(*lengths, self._device)

    def reserve(self, tokens: int) -> int:
        if tokens > self._room:
            self._room = max(tokens, min(self._longest, tokens + max(_ROOM_STEP, tokens // 2)))
        return self._room

    def begin_static(self, positions: Tensor) -> None:
        self._places = torch.arange(len(positions), device=self._device), positions
        self._singles, self._shortest, self._widest = len(positions), 0, self._room
        self._masks = {}

    def share_prefix(self, length: int) -> None:
        self.copy(0, slice(1, None), length)

    def copy(self, source: int, destination: int | slice, length: int) -> None:
        for held in self._layers.values():
            for part in held:
                part[destination, :, :length] = part[source, :, :length]

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._held(layer.cache_key, k)
        slots, positions = self._places
        keys[slots, :, positions], values[slots, :, positions] = k, v
        singles, cap, sinks = self._singles, layer.spec.softcap, layer.own_sinks(q.shape[1])
        parts = [self._attend_singles(layer, q[:singles], keys, values, sinks)] if singles else []
        if singles < len(q):
            slots, positions = self._history
            seen = q[singles:], keys[slots, :, positions], values[slots, :, positions]
            settings = self._spans, layer.scale, layer.window
            is_plain = not cap and sinks is None
            parts.append(attend(*seen, *settings) if is_plain else eager_attention(*seen, *settings, cap, None, sinks))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _attend_singles(self, layer: Any, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        """One query a slot, [slots, heads, head_dim], against [slots, KV heads, positions, head_dim]."""
        seen = slice(max(0, self._shortest - layer.window) if layer.window else 0, self._widest)
        if layer.window not in self._masks:
            stops = self._places[1][: len(q), None, None, None] + 1
            ago = stops - torch.arange(seen.start, seen.stop, device=self._device)
            hidden = (ago <= 0) | (ago > (layer.window or seen.stop))
            self._masks[layer.window] = q.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
        mask, keys, values = self._masks[layer.window], keys[: len(q), :, seen], values[: len(q), :, seen]
        # The query heads of one KV head stand where tokens would, so that its keys are read once and never copied.
        grouped = q.unflatten(1, (keys.shape[1], -1))
        if (cap := layer.spec.softcap) or sinks is not None:
            scores = (grouped @ keys.mT).float()
            scores = (scores * (layer.scale / cap)).tanh() * cap if cap else scores * layer.scale
            sinks = None if sinks is None else sinks.view(grouped.shape[1:3])
            mixed = softmax_with_sinks(scores + mask, sinks).to(values.dtype) @ values
        else:
            mixed = nn.functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=layer.scale)
        return mixed.flatten(1, 2)

    def _held(self, layer: Hashable, k: Tensor) -> Tensor:
        held = self._layers.get(layer)
        if held is None or held.shape[3] < self._room:
            # Zeros, because what a mask hides is still multiplied.
            self._layers[layer] = k.new_zeros(2, self._slots, k.shape[1], self._room, k.shape[2])
            if held is not None:
                self._layers[layer][:, :, :, : held.shape[3]] = held
        return self._layers[layer]

    def _index(self, runs: Sequence[TokenRange]) -> tuple[Tensor, Tensor]:
        slots = np.repeat([run.slot for run in runs], [run.stop - run.start for run in runs])
        return self._on_device(slots), self._on_device(np.concatenate([np.arange(r.start, r.stop) for r in runs]))

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)
