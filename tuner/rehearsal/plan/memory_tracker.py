"""Running torch code on fake tensors, and keeping account of the memory that real ones would take."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tuner.rehearsal.plan.fake_tensor import call_faked

aten = torch.ops.aten
HOST = "host"  # a part that is not on the device
RECEIVED = "received"  # a pipeline's buffers, one for each micro-batch of the step

# Memory that an operator takes and frees again inside itself, from its arguments.
Workspaces = dict[str, Callable[..., int]]

# Of the code that allocates, by file. The innermost frame that is listed decides.
_PART_BY_PLACE = {
    "torch/distributed/fsdp/": "communication",
    "torch/distributed/pipelining/": RECEIVED,
    "tuner/core/ops/collectives.py": "communication",
    "tuner/parallel/gradients.py": "communication",
    "tuner/": "activations",
}


@dataclass(slots=True)
class _Block:
    part: str  # may be corrected later, as when a product turns out to be a gradient
    size: int = 0


class MemoryTracker(TorchDispatchMode):
    """Inside it, new tensors are fake. Those made from numpy or from Python numbers stay real, as they steer code."""

    def __init__(self, workspaces: Workspaces) -> None:
        super().__init__()
        self.part: str | None = None  # of what is allocated now; None goes by the calling code
        self.held = 0
        self.highest = 0
        self._workspaces = workspaces
        self._blocks: dict[int, _Block] = {}
        self._events: list[tuple[_Block, int] | tuple[None, list[Hashable]]] = []
        self._paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a trace, and torch's guard against that would slow every operator

    @contextmanager
    def recording(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def noting_resize(storage: torch.UntypedStorage, size: int) -> Any:  # how FSDP frees gathered weights
            if block := self._blocks.get(storage._cdata):
                self._set_size(block, size)
            return resize(storage, size)

        with patch.object(torch.UntypedStorage, "resize_", noting_resize), self:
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

    def note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._blocks and tensor.device.type != "meta":
            block = self._blocks[storage._cdata] = _Block(self.part or _part_by_caller())
            self._set_size(block, storage.nbytes())
            weakref.finalize(storage, self._free, storage._cdata).atexit = False

    def spike(self, size: int) -> None:
        """Memory that is taken and freed at once."""
        block = _Block(self.part or "activations")
        self._set_size(block, size)
        self._set_size(block, 0)

    def rebook(self, tensor: Tensor, part: str) -> None:
        tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if block := self._blocks.get(tensor.untyped_storage()._cdata):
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

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it will call again, with its local tensors
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor, working out whole shapes
            return func(*args, **kwargs)
        if FakeTensor in types and func is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()  # a finite loss, and a norm that is not zero
        if FakeTensor in types or _makes_a_tensor(args, kwargs):
            result = call_faked(func, types, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if not self._paused and not func.is_view:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, Tensor):
                    self.note(tensor)
            if workspace := self._workspaces.get(func.overloadpacket.__name__):
                self.spike(workspace(*args))
        return result

    def _set_size(self, block: _Block, size: int) -> None:
        self._events.append((block, size - block.size))
        self.held += size - block.size
        self.highest, block.size = max(self.highest, self.held), size

    def _free(self, key: int) -> None:
        self._set_size(self._blocks.pop(key), 0)


def _makes_a_tensor(args: Any, kwargs: dict[str, Any]) -> bool:
    """From nothing, or from a meta tensor. Single numbers, such as an optimizer's count of steps, are left real."""
    if getattr(kwargs.get("device"), "type", None) != "cpu" or not args:
        return False
    return args[0].is_meta if isinstance(args[0], Tensor) else args[0] != []


def _part_by_caller() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if file != __file__:
            for place, part in _PART_BY_PLACE.items():
                if place in file:
                    return part
        frame = frame.f_back
    return "activations"
