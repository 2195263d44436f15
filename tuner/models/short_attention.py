"""Causal attention over short spans on CPU, as plain products whose weights are kept for the backward pass.

Below 512 keys torch's fused CPU kernel skips nothing that the mask hides, and it computes the weights twice.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tuner.core.hardware import hardware
from tuner.core.model_inputs import Spans

_QUERIES_AT_ONCE = 96
_MAX_KEYS = 256  # for the mean query. The kept weights are then a fifth of a block's activations at most


def is_short(q: Tensor, spans: Spans) -> bool:
    pairs = sum(n * (keys - n // 2) for n, keys in zip(spans.query_lengths, spans.key_lengths, strict=True))
    return not hardware().is_cuda(q) and q.dtype == torch.float32 and pairs <= _MAX_KEYS * len(q)


def attend_short(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """`q` and the result are [queries, heads, head_dim]; `k` and `v` are [keys, KV heads, head_dim]."""
    return _Attention.apply(q, k, v, list(_tiles(spans)), scale)


def _tiles(spans: Spans) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, each with the keys that its last query sees."""
    query = key = 0
    for queries, keys in zip(spans.query_lengths, spans.key_lengths, strict=True):
        count = -(-queries // _QUERIES_AT_ONCE)
        for start, stop in pairwise(queries * i // count for i in range(count + 1)):
            yield slice(query + start, query + stop), slice(key, key + keys - queries + stop)
        query, key = query + queries, key + keys


def _grouped(x: Tensor, num_kv_heads: int) -> Tensor:
    """A view as [KV heads, tokens, heads of the group, head_dim]: one product then serves a whole group."""
    return x.unflatten(1, (num_kv_heads, -1)).transpose(0, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[tuple[slice, slice]], scale: float) -> Tensor:
        output, by_group = q.new_empty(q.shape), _grouped(q, k.shape[1])
        mixed = _grouped(output, k.shape[1])
        q = torch.mul(by_group, scale, out=q.new_empty(by_group.shape))
        k, v = k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()
        hidden = q.new_full((_QUERIES_AT_ONCE, _QUERIES_AT_ONCE), -torch.inf).triu_(1)[:, None]
        weights = []
        for queries, keys in tiles:
            count = queries.stop - queries.start
            scores = torch.bmm(q[:, queries].flatten(1, 2), k[:, keys].mT)
            scores.unflatten(1, (count, -1))[..., -count:].add_(hidden[:count, :, :count])
            weights.append(scores.softmax(-1))
            mixed[:, queries] = torch.bmm(weights[-1], v[:, keys]).unflatten(1, (count, -1))
        ctx.save_for_backward(q, k, v, *weights)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, *weights = ctx.saved_tensors
        grad_q, grad_k, grad_v = grad.new_empty(grad.shape), torch.zeros_like(k), torch.zeros_like(v)
        grad, grad_by_group = _grouped(grad, len(k)).contiguous(), _grouped(grad_q, len(k))
        for (queries, keys), weight in zip(ctx.tiles, weights, strict=True):
            part = grad[:, queries].flatten(1, 2)
            grad_v[:, keys].add_(torch.bmm(weight.mT, part))
            grad_scores = torch._softmax_backward_data(torch.bmm(part, v[:, keys].mT), weight, -1, weight.dtype)
            grad_k[:, keys].add_(torch.bmm(grad_scores.mT, q[:, queries].flatten(1, 2)))
            unscaled = torch.bmm(grad_scores, k[:, keys]).unflatten(1, (queries.stop - queries.start, -1))
            torch.mul(unscaled, ctx.scale, out=grad_by_group[:, queries])
        return grad_q, grad_k.transpose(0, 1), grad_v.transpose(0, 1), None, None
