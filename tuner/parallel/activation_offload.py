"""Keeping saved activations in host memory. On CUDA the copies run beside the computation, on a stream of their own."""

import weakref

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware

_SMALLEST_BYTES = 1024
_COPIES_IN_FLIGHT = 8  # a tensor's memory is not free until its copy is done, so the host must not run far ahead


class _Saved:
    def __init__(self, host: Tensor, earlier: "weakref.ref[_Saved] | None") -> None:
        self.host = host
        self.earlier = earlier  # likely the next that the backward pass will ask for
        self.fetched: tuple[Tensor, torch.cuda.Event] | None = None


class Offloader(torch.autograd.graph.saved_tensors_hooks):
    """What autograd saves inside this context goes to the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(self._pack, self._unpack)
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._latest: weakref.ref[_Saved] | None = None
        self._copies: list[torch.cuda.Event] = []

    def _pack(self, tensor: Tensor) -> Tensor | _Saved:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        # A compiled backward pass insists on the strides that it saved, which a copy keeps only if they are dense.
        if is_weight or tensor.nbytes < _SMALLEST_BYTES or tensor.device != self._device or not tensor.is_contiguous():
            return tensor.detach()
        saved = _Saved(self._to_host(tensor.detach()), self._latest)
        self._latest = weakref.ref(saved)
        return saved

    def _unpack(self, saved: Tensor | _Saved) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        if self._stream is None:
            return hardware().reload(saved.host)
        tensor, arrived = saved.fetched or self._fetch(saved)
        saved.fetched = None
        if saved.earlier and (earlier := saved.earlier()) and earlier.fetched is None:
            earlier.fetched = self._fetch(earlier)
        torch.cuda.current_stream().wait_event(arrived)
        return tensor

    def _to_host(self, tensor: Tensor) -> Tensor:
        if self._stream is None:
            return hardware().offload(tensor)
        if len(self._copies) == _COPIES_IN_FLIGHT:
            self._copies.pop(0).synchronize()
        host = torch.empty_like(tensor, device="cpu", pin_memory=True)
        self._copies.append(self._copy(host, tensor))
        tensor.record_stream(self._stream)
        return host

    def _fetch(self, saved: _Saved) -> tuple[Tensor, torch.cuda.Event]:
        tensor = torch.empty_like(saved.host, device=self._device)
        tensor.record_stream(self._stream)  # type: ignore[arg-type]
        return tensor, self._copy(tensor, saved.host)

    def _copy(self, target: Tensor, source: Tensor) -> torch.cuda.Event:
        assert self._stream is not None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()
