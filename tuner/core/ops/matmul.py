"""Matrix products, in the faster library for the processor.

torch gives fp32 products to MKL, which does not use AVX-512 on AMD's processors; oneDNN does, and is up to twice as
fast there. torch's one switch for oneDNN is a process-wide flag that also allows rounding to bf16, which oneDNN does
only on Intel's AMX units. So the flag is on only during these calls, only on such an AMD processor, and only once it is
seen to round nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor

_FEWEST_MULTIPLICATIONS = 2**20  # in a smaller product, oneDNN's slower start costs more than it gains
_TYPICAL_ROWS = 16  # of a product with a packed matrix


def multiply(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """[n, k] times [k, m]."""
    with library_for(a, b):
        return torch.mm(a, b, out=out)


def multiply_batches(a: Tensor, b: Tensor) -> Tensor:
    """[batch, n, k] times [batch, k, m]."""
    with library_for(a, b):
        return torch.bmm(a, b)


def add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool = False) -> Tensor:
    """Add `a` [n, k] times `b` [k, m] to `total` [n, m], in place."""
    with library_for(a, b):
        return total.addmm_(a, b, beta=int(not overwrite))


def can_pack(matrix: Tensor) -> bool:
    """Whether `packed_product` takes a matrix like this one, and is known to be faster than `multiply`."""
    return _is_plain(matrix) and _is_amd()


def packed_product(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """From [n, in] to [n, out], with a copy of `matrix`, [out, in], in the order in which oneDNN reads it.

    `multiply` reorders the matrix for every product, which takes longer than a product of a few rows itself.
    """
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix.detach(), _TYPICAL_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, None, "none", [], "")


def prefers_onednn(a: Tensor) -> bool:
    """Whether products with this tensor are faster here than inside torch's own kernels, which use MKL."""
    return _is_plain(a) and onednn_is_faster()


def library_for(a: Tensor, b: Tensor) -> AbstractContextManager[None]:
    """Inside, torch uses the faster library for products like that of `a` and `b`."""
    return _onednn() if prefers_onednn(a) and a.numel() * b.shape[-1] >= _FEWEST_MULTIPLICATIONS else nullcontext()


@cache
def onednn_is_faster() -> bool:
    if not (_is_amd() and torch.cpu.get_capabilities().get("avx512_bf16")):
        return False
    finer_than_bf16 = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    with _onednn():
        return torch.equal(finer_than_bf16 @ identity, finer_than_bf16)


def _is_plain(a: Tensor) -> bool:
    return type(a) is Tensor and a.is_cpu and a.dtype == torch.float32  # `tune plan` traces with fake ones


def _is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # only AMD has SSE4a


@contextmanager
def _onednn() -> Iterator[None]:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before
