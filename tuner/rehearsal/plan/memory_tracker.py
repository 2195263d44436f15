"""Running torch code on fake tensors, and keeping account of the memory that real ones would take."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.rehearsal.plan.torch_internals import FakeTensors, calling_library, storage_key, watching_resizes

HOST = "host"  # a part that is not on the device
RECEIVED = "received"  # a pipeline's buffers, one for each micro-batch of the step

# Memory that an operator takes and frees again inside itself, from its arguments.
Workspaces = dict[str, Callable[..., int]]

_PART_BY_LIBRARY = {"fsdp": "communication", "pipelining": RECEIVED, None: "activations"}


@dataclass(slots=True)
class _Block:
    part: str  # may be corrected later, as when a product turns out to be a gradient
    size: int = 0


class MemoryTracker:
    def __init__(self, workspaces: Workspaces) -> None:
        self.part: str | None = None  # of what is allocated now; None goes by the calling code
        self.held = 0
        self.highest = 0
        self._workspaces = workspaces
        self._blocks: dict[int, _Block] = {}
        self._events: list[tuple[_Block, int] | tuple[None, list[Hashable]]] = []
        self._paused = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside, new tensors are fake, and counted."""
        with watching_resizes(self._on_resize), FakeTensors(self._on_call):
            yield

    @contextmanager
    def booking_to(self, part: str) -> Iterator[None]:
        before, self.part = self.part, part
        try:
            yield
        finally:
            self.part = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def spike(self, size: int) -> None:
        """Memory that is taken and freed at once."""
        block = _Block(self.part or "activations")
        self._set_size(block, size)
        self._set_size(block, 0)

    def rebook(self, tensor: Tensor, part: str) -> None:
        if block := self._blocks.get(storage_key(tensor)):
            block.part = part

    def mark(self, *moments: Hashable) -> None:
        """What follows belongs to each of these moments, until the next mark."""
        self._events.append((None, list(moments)))

    def peaks(self, on_host: frozenset[str]) -> tuple[dict[Hashable, Counter[str]], int]:
        """Each moment's parts when the device holds the most, and the most that the parts `on_host` ever hold."""
        peaks: dict[Hashable, Counter[str]] = {}
        held: Counter[str] = Counter()
        moments: list[Hashable] = []
        total = highest = host = host_highest = 0
        for block, change in self._events:
            if block is None:
                moments, highest = change, -1  # type: ignore[assignment]
            elif block.part in on_host:
                host += change  # type: ignore[operator]
                host_highest = max(host_highest, host) if moments else 0
            else:
                held[block.part] += change  # type: ignore[operator]
                total += change  # type: ignore[operator]
            if total > highest:
                highest = total
                peaks |= dict.fromkeys(moments, held.copy())
        return peaks, host_highest

    def _on_call(self, operator: str, args: Any, result: Any) -> None:
        if self._paused:
            return
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor):
                self._note(tensor)
        if workspace := self._workspaces.get(operator):
            self.spike(workspace(*args))

    def _on_resize(self, storage: torch.UntypedStorage, size: int) -> None:
        if block := self._blocks.get(storage_key(storage)):
            self._set_size(block, size)

    def _note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := storage_key(storage)) not in self._blocks and tensor.device.type != "meta":
            block = self._blocks[key] = _Block(self.part or _PART_BY_LIBRARY[calling_library()])
            self._set_size(block, storage.nbytes())
            weakref.finalize(storage, self._free, key).atexit = False

    def _set_size(self, block: _Block, size: int) -> None:
        self._events.append((block, size - block.size))
        self.held += size - block.size
        self.highest, block.size = max(self.highest, self.held), size

    def _free(self, key: int) -> None:
        self._set_size(self._blocks.pop(key), 0)
