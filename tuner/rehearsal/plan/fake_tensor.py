"""Fake tensors, faster. A trace repeats a few hundred calls many times, and a plan makes many traces."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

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


def call_faked(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
