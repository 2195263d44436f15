"""Trying an optional kernel on small inputs, against plain products in fp32, before a model relies on it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.core.model_inputs import Spans

Attend = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]

# Queries and keys of each span: packed rows, then rows with keys before their queries. The two totals differ, so a
# compiled kernel is also tried in the form that takes any length.
_LENGTHS = [([150, 1, 190], [150, 1, 190]), ([130, 9, 160], [400, 9, 210])]
_TOLERANCE = 0.03  # of a result's norm. Rounding to bf16 gives under a hundredth


class Heads(NamedTuple):
    """What a kernel is built for."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(q: Tensor, k: Tensor) -> "Heads":
        return Heads(q.shape[1], k.shape[1], q.shape[2], q.dtype, q.device)


def find_fault(kernel: Attend, reference: Attend, heads: Heads) -> str | None:
    """Why the kernel can't be used, or None if its results and gradients are right."""
    return fault_of(lambda: _compare(kernel, reference, heads))


def fault_of(check: Callable[[], None]) -> str | None:
    """What a check raises, in one line."""
    # A new thread has none of the caller's autograd state, such as the hooks of a checkpoint that is under way.
    # But it starts on GPU 0, whichever this rank has. Setting the device -1 does nothing.
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
        error = thread.submit(check).exception()
    return None if error is None else f"{type(error).__name__}: {error}".partition("\n")[0]


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], reference: str) -> None:
    for ours, wanted in zip(found, expected, strict=True):
        if not (ours - wanted).norm() <= _TOLERANCE * wanted.norm():
            raise ArithmeticError(f"its results differ from those of {reference}")


def _compare(kernel: Attend, reference: Attend, heads: Heads) -> None:
    generator = torch.Generator().manual_seed(0)

    def random(tokens: int, count: int) -> Tensor:
        return torch.randn(tokens, count, heads.head_dim, generator=generator).to(heads.device, heads.dtype)

    for query_lengths, key_lengths in _LENGTHS:
        spans = Spans.of(query_lengths, key_lengths, heads.device)
        q, grad = (random(sum(query_lengths), heads.num_heads) for _ in range(2))
        k, v = (random(sum(key_lengths), heads.num_kv_heads) for _ in range(2))
        found = _with_gradients(kernel, [q, k, v], spans, grad)
        expected = _with_gradients(reference, [q.float(), k.float(), v.float()], spans, grad.float())
        require_close(found, expected, "plain attention")


def _with_gradients(attend: Attend, inputs: list[Tensor], spans: Spans, grad: Tensor) -> list[Tensor]:
    q, k, v = (x.detach().requires_grad_() for x in inputs)
    output = attend(q, k, v, spans)
    return [output.detach(), *torch.autograd.grad(output, (q, k, v), grad)]
