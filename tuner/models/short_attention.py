"""Causal attention over short spans on CPU, as plain products.

Below 512 keys torch's fused CPU kernel skips nothing that the mask hides, and it computes the weights twice, where this
keeps them. It also multiplies with MKL. So where oneDNN is faster, longer spans come here too, and keep no weights.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tuner.core.hardware import hardware
from tuner.core.model_inputs import Spans
from tuner.core.ops.matmul import multiply_batches, prefers_onednn

_QUERIES_AT_ONCE = 96
_MAX_KEYS_KEPT = 256  # for the mean query. The kept weights are then a fifth of a block's activations at most
_MAX_KEYS_WITH_ONEDNN = 2048  # in a span. Past this, a tile's scores are too large for the processor's cache

_Tile = tuple[slice, slice]  # a run of queries, and the keys that its last query sees


def is_short(q: Tensor, spans: Spans) -> bool:
    if not hasattr(torch, "_softmax_backward_data"):  # it is private, and without it torch's own kernel serves
        return False
    if hardware().is_cuda(q) or q.dtype != torch.float32:
        return False
    return _keeps_weights(spans) or (prefers_onednn(q) and max(spans.key_lengths) <= _MAX_KEYS_WITH_ONEDNN)


def attend_short(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """`q` and the result are [queries, heads, head_dim]; `k` and `v` are [keys, KV heads, head_dim]."""
    return _Attention.apply(q, k, v, list(_tiles(spans)), scale, _keeps_weights(spans))


def _keeps_weights(spans: Spans) -> bool:
    pairs = sum(n * (keys - n // 2) for n, keys in zip(spans.query_lengths, spans.key_lengths, strict=True))
    return pairs <= _MAX_KEYS_KEPT * sum(spans.query_lengths)


def _tiles(spans: Spans) -> Iterator[_Tile]:
    query = key = 0
    for queries, keys in zip(spans.query_lengths, spans.key_lengths, strict=True):
        count = -(-queries // _QUERIES_AT_ONCE)
        for start, stop in pairwise(queries * i // count for i in range(count + 1)):
            yield slice(query + start, query + stop), slice(key, key + keys - queries + stop)
        query, key = query + queries, key + keys


def _grouped(x: Tensor, num_kv_heads: int) -> Tensor:
    """A view as [KV heads, tokens, heads of the group, head_dim]: one product then serves a whole group."""
    return x.unflatten(1, (num_kv_heads, -1)).transpose(0, 1)


def _weights(queries: Tensor, keys: Tensor, mask: Tensor, count: int) -> Tensor:
    """A tile's softmax, [KV heads, `count` queries x heads of the group, keys]. `keys` is transposed and scaled."""
    scores = multiply_batches(queries, keys)
    scores.unflatten(1, (count, -1))[..., -count:].add_(mask[:count, :, :count])
    return torch.softmax(scores, -1, out=scores)


def _causal_mask(like: Tensor) -> Tensor:
    """What to add to the scores of a tile's queries for their own keys, [queries, 1, keys]."""
    return like.new_full((_QUERIES_AT_ONCE, _QUERIES_AT_ONCE), -torch.inf).triu_(1)[:, None]


class _Attention(torch.autograd.Function):
    """Some tensors are held transposed, because a product is slower where its second factor is a transposed view."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[_Tile], scale: float, keep: bool) -> Tensor:
        output, num_kv_heads, mask = q.new_empty(q.shape), k.shape[1], _causal_mask(q)
        mixed, by_group = _grouped(output, num_kv_heads), _grouped(q, num_kv_heads)
        k_transposed, values = (k * scale).permute(1, 2, 0).contiguous(), v.transpose(0, 1)
        kept = []
        for queries, keys in tiles:
            count, part = queries.stop - queries.start, by_group[:, queries].flatten(1, 2)
            weights = _weights(part, k_transposed[..., keys], mask, count)
            mixed[:, queries] = multiply_batches(weights, values[:, keys]).unflatten(1, (count, -1))
            kept += [part, weights if keep else None]
        ctx.save_for_backward(k_transposed, v.permute(1, 2, 0).contiguous(), *kept)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        k_transposed, v_transposed, *kept = ctx.saved_tensors  # [KV heads, head_dim, keys], as their gradients are
        grad_q, grad_k, grad_v = grad.new_empty(grad.shape), *map(torch.zeros_like, (k_transposed, v_transposed))
        k, mask = k_transposed.mT.contiguous(), _causal_mask(grad)
        grad, grad_by_group = _grouped(grad, len(k)), _grouped(grad_q, len(k))
        for (queries, keys), part, weights in zip(ctx.tiles, kept[::2], kept[1::2], strict=True):
            count, grad_part = queries.stop - queries.start, grad[:, queries].flatten(1, 2)
            if weights is None:
                weights = _weights(part, k_transposed[..., keys], mask, count)
            grad_v[..., keys].add_(multiply_batches(grad_part.mT, weights))
            grad_weights = multiply_batches(grad_part, v_transposed[..., keys])
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_k[..., keys].add_(multiply_batches(part.mT, grad_scores), alpha=ctx.scale)
            grad_by_group[:, queries] = multiply_batches(grad_scores, k[:, keys]).unflatten(1, (count, -1))
        return grad_q, grad_k.permute(2, 0, 1), grad_v.permute(2, 0, 1), None, None, None
