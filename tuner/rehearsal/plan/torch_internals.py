"""All of torch's private API that a plan needs: fake tensors, a dispatch mode and the fake process group.

When a new torch breaks `tune plan`, the repair belongs here. A trace repeats a few hundred calls many times, and a plan
makes many traces, so torch's fake mode is asked only once about each.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # lets collectives take fake tensors
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)  # each names its operator in `func`

_CPU, _META = torch.device("cpu"), torch.device("meta")
_MODE = FakeTensorMode(allow_non_fake_inputs=True)
_ATTRIBUTES = vars(FakeTensor(_MODE, torch.empty(0, device=_META), _CPU))


class TensorShape(NamedTuple):
    """All that there is to a fake tensor with memory of its own."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "TensorShape":
        return TensorShape(tensor.shape, tensor.stride(), tensor.dtype)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype)


# For each call: the shape of each new result, or the place among the arguments of one that was written in place.
_results: dict[object, Any] = {}


class FakeTensors(TorchDispatchMode):
    """Inside it, new tensors are fake. Those made from numpy or from Python numbers stay real, as they steer code."""

    def __init__(self, on_call: Callable[[str, Any, Any], None]) -> None:
        """`on_call` gets the name, the arguments and the result of each operator that is not a view."""
        super().__init__()
        self._on_call = on_call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a trace, and torch's guard against that would slow every operator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it will call again, with its local tensors
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor, working out whole shapes
            return func(*args, **kwargs)
        if FakeTensor in types and func is torch.ops.aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()  # a finite loss, and a norm that is not zero
        if FakeTensor in types or _makes_a_tensor(args, kwargs):
            result = _call_faked(func, types, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if not func.is_view:
            self._on_call(func.overloadpacket.__name__, args, result)
        return result


def real_tensors() -> AbstractContextManager[Any]:
    """Suspends `FakeTensors`."""
    return _disable_current_modes()


def storage_key(holder: Tensor | torch.UntypedStorage) -> int:
    """The same for all tensors that share memory. Fake ones have no address to go by."""
    if isinstance(holder, DTensor):
        holder = holder._local_tensor
    return (holder.untyped_storage() if isinstance(holder, Tensor) else holder)._cdata


@contextmanager
def watching_resizes(on_resize: Callable[[torch.UntypedStorage, int], None]) -> Iterator[None]:
    """FSDP frees gathered weights by resizing their storage, which no dispatch mode or hook is told of."""
    resize = torch.UntypedStorage.resize_

    def watched(storage: torch.UntypedStorage, size: int) -> Any:
        on_resize(storage, size)
        return resize(storage, size)

    torch.UntypedStorage.resize_ = watched  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        del torch.UntypedStorage.resize_  # which uncovers its base class's


def calling_library() -> str | None:
    """`fsdp` or `pipelining`, if that part of torch is allocating for itself, and not for our code that it calls."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not FakeTensors.__torch_dispatch__.__code__:
        frame = frame.f_back  # out of `on_call`
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        for library in ("fsdp", "pipelining"):
            if module.startswith(f"torch.distributed.{library}."):
                return library
        if module.startswith("tuner.") and module != __name__:
            return None
        frame = frame.f_back
    return None


@contextmanager
def fake_process_group(rank: int, world_size: int) -> Iterator[None]:
    """This process is one rank of a job, and its collectives return at once."""
    excepthook = sys.excepthook
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    sys.excepthook = excepthook  # torch's would put a rank before each line of a traceback
    try:
        yield
    finally:
        dist.destroy_process_group()


def _makes_a_tensor(args: Any, kwargs: dict[str, Any]) -> bool:
    """From nothing, or from a meta tensor. Single numbers, such as an optimizer's count of steps, are left real."""
    if getattr(kwargs.get("device"), "type", None) != "cpu" or not args:
        return False
    return args[0].is_meta if isinstance(args[0], Tensor) else args[0] != []


def _call_faked(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What torch's fake mode returns for an operator. It is asked once for each signature."""
    if func.is_view and isinstance(args[0], FakeTensor):
        with in_kernel_invocation_manager(_MODE):
            views = func(*args, **kwargs)
        return [_faked(view) for view in views] if isinstance(views, list) else _faked(views)
    if func.namespace == "c10d" or torch.Tag.inplace_view in func.tags:
        return _MODE.dispatch(func, types, args, kwargs)
    inputs = [*args, *kwargs.values()]
    key = func, tuple(kwargs), signature(inputs)
    if key in _results:
        return _rebuilt(_results[key], inputs)
    result = _MODE.dispatch(func, types, args, kwargs)
    outputs = result if isinstance(result, tuple | list) else [result]
    shapes = [_described(output, inputs) for output in outputs]
    if NotImplemented not in shapes and key[2] == signature(inputs):  # `out=` may have resized one
        _results[key] = shapes if isinstance(result, list) else tuple(shapes) if result is outputs else shapes[0]
    return result


def signature(values: Any) -> tuple[Any, ...]:
    return tuple(
        (x.shape, x.stride(), x.dtype)
        if isinstance(x, Tensor)
        else signature(x)
        if isinstance(x, list | tuple)
        else (type(x), x)
        for x in values
    )


def _described(output: Any, inputs: list[Any]) -> Any:
    if output is None:
        return None
    for place, value in enumerate(inputs):
        if value is output:
            return place
    if not isinstance(output, FakeTensor):
        return NotImplemented
    storages = {x.untyped_storage()._cdata for x in inputs if isinstance(x, Tensor)}
    return NotImplemented if output.untyped_storage()._cdata in storages else TensorShape.of(output)


def _rebuilt(described: Any, inputs: list[Any]) -> Any:
    if isinstance(described, TensorShape):
        return _faked(torch.empty_strided(described.size, described.stride, dtype=described.dtype, device=_META))
    if isinstance(described, tuple | list):
        return type(described)(_rebuilt(each, inputs) for each in described)
    return None if described is None else inputs[described]


def _faked(meta: Tensor) -> Tensor:
    """What FakeTensor's constructor does, less its checks, which took a quarter of a trace's time."""
    if isinstance(meta, FakeTensor):
        return meta
    fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=_CPU)
    vars(fake).update(_ATTRIBUTES)
    return fake
