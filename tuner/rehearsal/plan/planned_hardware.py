"""The hardware that a plan assumes: what CUDA and compiled kernels do with memory, in a trace that has neither."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from tuner.core.hardware import Hardware, hardware
from tuner.rehearsal.plan.memory_tracker import HOST, MemoryTracker, Workspaces
from tuner.rehearsal.plan.torch_internals import TensorShape, signature

_CAPABILITY = (9, 0)  # an H100's
_USUAL_GPU_BYTES = 80 * 2**30
# For a fused function's inputs: its results, whether it keeps those inputs, and whether it returns a tuple.
_behaviours: dict[object, tuple[list[TensorShape], bool, bool]] = {}


def _flash_backward(grad: Tensor, queries: Tensor, keys: Tensor, *_: Any) -> int:
    """It sums the queries' gradient in fp32, and has the keys' and values' for every query head before it sums them."""
    groups = queries.shape[1] // keys.shape[1]
    return 4 * queries.numel() + (2 * groups * keys.nbytes if groups > 1 else 0)


WORKSPACES: dict[str, Workspaces] = {
    "cuda": {"logsumexp": lambda x, *_: x.nbytes, "_varlen_attn_backward": _flash_backward},
    "cpu": {
        "logsumexp": lambda x, *_: x.nbytes,
        # gloo makes both of these on a copy of the whole.
        "_allgather_base_": lambda whole, *_: whole.nbytes,
        "_reduce_scatter_base_": lambda part, whole, *_: whole.nbytes,
    },
}


class AssumedGpu(Hardware):
    """Lets `auto` settings resolve as they do on a machine with GPUs, whether or not this one has any."""

    def has_gpu(self) -> bool:
        return True

    def gpu_has_bf16(self) -> bool:
        return True

    def memory(self, kind: str, ranks_on_machine: int) -> int:
        return super().memory(kind, ranks_on_machine) if super().has_gpu() else _USUAL_GPU_BYTES


class TracedHardware(Hardware):
    """Fake CPU tensors take the branches of `kind`: autograd can't run fake CUDA tensors in a CPU build of torch."""

    is_real = False

    def __init__(self, kind: str, tracker: MemoryTracker, worst_routing: bool = False) -> None:
        self._worst_routing = worst_routing
        self._kind, self._on_cuda, self._tracker = kind, kind == "cuda", tracker
        self._has_bf16 = self._on_cuda and hardware().gpu_has_bf16()
        self._temporaries: dict[object, int] = {}  # bytes, of the kernels that work in place

    def has_gpu(self) -> bool:
        return self._on_cuda

    def gpu_has_bf16(self) -> bool:
        return self._has_bf16

    def kind(self, device: torch.device) -> str:
        return self._kind

    def is_cuda(self, tensor: Tensor) -> bool:
        return self._on_cuda

    def cuda_capability(self, tensor: Tensor) -> tuple[int, int]:
        return _CAPABILITY if self._on_cuda else (0, 0)

    def group_backend(self, device: torch.device) -> str:
        return "fake"

    def why_no_compiler(self, device: torch.device) -> str | None:
        return None

    def run_kernel(self, function: Callable[..., Any], args: Sequence[Any], *, compiled: bool) -> Any:
        tracker = self._tracker
        if compiled:  # it holds only its inputs and results
            return _fused(tracker, function, *args)
        key = function, signature(args)
        if key in self._temporaries:  # an optimizer calls it for many equal tensors
            tracker.spike(self._temporaries[key])
            return None
        before = tracker.highest = tracker.held
        result = function(*args)
        if result is None:
            self._temporaries[key] = tracker.highest - before
        return result

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self._on_cuda:
            return _fused(self._tracker, nn.functional.rms_norm, x, weight.shape, weight, eps)
        return super().rms_norm(x, weight, eps)

    def causal_mask(self, queries: int, keys: int) -> Tensor | None:
        """CUDA's kernels align a causal mask either way without making it. The CPU's make it whole."""
        if self._on_cuda or queries == keys:
            return None
        return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)

    def offload(self, tensor: Tensor) -> Tensor:
        if not self._on_cuda:
            return tensor.clone()
        with self._tracker.booking_to(HOST):
            return tensor.clone()

    def reload(self, offloaded: Tensor) -> Tensor:
        return offloaded.clone() if self._on_cuda else offloaded

    def read_counts(self, counts: Tensor, *, balanced: int, most: int) -> list[int]:
        return [most if self._worst_routing else balanced] * len(counts)

    def communicating(self) -> AbstractContextManager[None]:
        return self._tracker.booking_to("communication")


def _fused(tracker: MemoryTracker, function: Callable[..., Any], *args: Any) -> Any:
    key = function, signature(args), tuple(getattr(x, "requires_grad", False) for x in args)
    if key not in _behaviours:
        saved: list[bool] = []
        hooks = saved_tensors_hooks(lambda x: saved.append(x.requires_grad), lambda _: torch.empty(0))
        with tracker.paused(), hooks, torch.set_grad_enabled(any(key[2])):
            result = function(*args)
        results = result if isinstance(result, tuple) else () if result is None else (result,)
        # A linear map, such as a rotation, has no use for its input in the backward pass.
        _behaviours[key] = [TensorShape.of(x) for x in results], any(saved) or not saved, isinstance(result, tuple)
    shapes, keeps_inputs, several = _behaviours[key]
    results = _Fused.apply(shapes, keeps_inputs, *args) if shapes else (None,)
    return results if several else results[0]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[TensorShape], keeps_inputs: bool, *args: Any) -> tuple[Tensor, ...]:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in args]
        if keeps_inputs:
            ctx.save_for_backward(*(x for x in args if isinstance(x, Tensor)))
        return tuple(shape.empty() for shape in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _held = ctx.saved_tensors  # fetched, or computed again, and alive while the gradients are made
        wanted = zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(torch.empty(x[0], dtype=x[1]) if needed else None for x, needed in wanted)
