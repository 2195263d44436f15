"""What CUDA and compiled kernels do with memory, for a trace that has neither."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention.bias import CausalBias

from tuner.config import Config
from tuner.core import devices
from tuner.core.ops import output_layer
from tuner.core.ops.kernels import Kernel
from tuner.core.stage import Stages
from tuner.optim import low_bit_adamw
from tuner.parallel import compilation
from tuner.parallel.activation_offload import Offloader
from tuner.rehearsal.plan.fake_tensor import TensorShape, signature
from tuner.rehearsal.plan.memory_tracker import HOST, MemoryTracker, Workspaces

_CAPABILITY = (9, 0)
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


@contextmanager
def seeing_a_gpu() -> Iterator[None]:
    """Let `auto` settings resolve as they do on a machine with GPUs."""
    cuda = SimpleNamespace(is_available=lambda: True, is_bf16_supported=lambda *_: True)
    with patch.object(devices, "torch", SimpleNamespace(cuda=cuda)):
        yield


@contextmanager
def cuda_paths(tracker: MemoryTracker) -> Iterator[None]:
    """Fake CPU tensors take CUDA's branches: autograd can't run fake CUDA tensors in a CPU build of torch."""
    to_host, unpack = Offloader._to_host, Offloader._unpack
    rms_norm, attention = torch.nn.functional.rms_norm, torch.nn.functional.scaled_dot_product_attention

    def offloaded(offloader: Offloader, tensor: Tensor) -> Tensor:
        with tracker.booking_to(HOST):
            return to_host(offloader, tensor)

    def fetched(offloader: Offloader, saved: Any) -> Tensor:
        return unpack(offloader, saved) if isinstance(saved, Tensor) else unpack(offloader, saved).clone()

    def fused_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
        return _fused(tracker, rms_norm, x, shape, weight, eps)

    def without_mask(*args: Any, **kwargs: Any) -> Tensor:
        """CUDA's kernels align a causal mask either way without making it."""
        if isinstance(kwargs.get("attn_mask"), CausalBias):
            del kwargs["attn_mask"]
        return attention(*args, **kwargs)

    with ExitStack() as stack:
        changes: list[Any] = [
            patch.object(FakeTensor, "is_cuda", True),
            patch.object(torch.cuda, "get_device_capability", lambda *_: _CAPABILITY),
            patch.multiple(torch.nn.functional, rms_norm=fused_norm, scaled_dot_product_attention=without_mask),
            patch.multiple(Offloader, _to_host=offloaded, _unpack=fetched),
            *(patch.dict(sizes, cpu=sizes["cuda"]) for sizes in (output_layer._CHUNK_LOGITS, low_bit_adamw._CHUNK)),
        ]
        for change in changes:
            stack.enter_context(change)
        yield


def apply_compile(stages: Stages, cfg: Config) -> None:
    """The real call, as on the planned device and with a compiler there."""
    mesh = stages.mesh
    stages.mesh = replace(mesh, device=torch.device(devices.resolve_device(cfg)))
    with patch.object(compilation, "_lacking", lambda _: None):
        compilation.apply_compile(stages, cfg)
    stages.mesh = mesh


@contextmanager
def kernels_uncompiled(tracker: MemoryTracker) -> Iterator[None]:
    """A compiled kernel holds only its inputs and results."""
    temporaries: dict[object, int] = {}
    chunks = low_bit_adamw._chunks

    def call(kernel: Kernel, *args: Any) -> Any:
        if kernel.compiled:
            return _fused(tracker, kernel.function, *args)
        key = kernel, signature(args)
        if key in temporaries:  # it works in place, and an optimizer calls it for many equal tensors
            tracker.spike(temporaries[key])
            return None
        before = tracker.highest = tracker.held
        result = kernel.function(*args)
        if result is None:
            temporaries[key] = tracker.highest - before
        return result

    # No chunk of an update is larger than its first.
    with (
        patch.object(Kernel, "__call__", call),
        patch.object(low_bit_adamw, "_chunks", lambda *a: islice(chunks(*a), 1)),
    ):
        yield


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
