"""Causal attention over short spans on CPU, as plain products.

Below 512 keys torch's fused CPU kernel skips nothing that the mask hides, and it computes the weights twice, where this
keeps them. It also multiplies with MKL. So where oneDNN is faster, longer spans come here too, and keep no weights.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.model_inputs import Spans
from tuner.core.ops.matmul import multiply_batches, prefers_onednn

_QUERIES_AT_ONCE = 96
_KEY_MULTIPLE = 16  # it divides _QUERIES_AT_ONCE
_MAX_KEYS_KEPT = 256  # for the mean query. The kept weights are then a fifth of a block's activations at most
_MAX_KEYS_WITH_ONEDNN = 2048  # in a span. Past this, a tile's scores are too large for the processor's cache


class _Tile(NamedTuple):
    """A run of queries, and the keys that its last query sees. Both are followed by the same amount of padding.

    The padding's keys are whichever come next, which the causal mask hides. Its queries and their gradients are zero.
    """

    queries: slice  # without the padding
    keys: slice  # with it
    padding: int

    @property
    def padded_count(self) -> int:
        return self.queries.stop - self.queries.start + self.padding

    def take(self, grouped: Tensor) -> Tensor:
        """Its part of a `_grouped` tensor, as [KV heads, queries x heads of the group, head_dim]."""
        own = grouped[:, self.queries]
        return (nn.functional.pad(own, (0, 0, 0, 0, 0, self.padding)) if self.padding else own).flatten(1, 2)

    def put(self, grouped: Tensor, part: Tensor) -> None:
        """The reverse of `take`."""
        count = self.padded_count
        grouped[:, self.queries] = part.unflatten(1, (count, -1))[:, : count - self.padding]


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
    """Cut at fixed positions and padded, so that few shapes occur: oneDNN compiles and keeps code for each shape."""
    query = key = 0
    for queries, keys in zip(spans.query_lengths, spans.key_lengths, strict=True):
        first = keys - queries  # the first query's position among the keys
        cuts = [cut for cut in range(0, keys, _QUERIES_AT_ONCE) if cut > first]
        for start, stop in pairwise([first, *cuts, keys]):
            padding = -stop % _KEY_MULTIPLE
            yield _Tile(slice(query + start - first, query + stop - first), slice(key, key + stop + padding), padding)
        query, key = query + queries, key + keys


def _grouped(x: Tensor, num_kv_heads: int) -> Tensor:
    """A view as [KV heads, tokens, heads of the group, head_dim]: one product then serves a whole group."""
    return x.unflatten(1, (num_kv_heads, -1)).transpose(0, 1)


def _transposed(x: Tensor) -> Tensor:
    """From [keys, KV heads, head_dim] to [KV heads, head_dim, keys], with room for the last tile's padding."""
    return nn.functional.pad(x.permute(1, 2, 0), (0, _KEY_MULTIPLE)).contiguous()


def _causal_mask(like: Tensor) -> Tensor:
    """What to add to the scores of a tile's queries for their own keys, [queries, 1, keys]."""
    return like.new_full((_QUERIES_AT_ONCE, _QUERIES_AT_ONCE), -torch.inf).triu_(1)[:, None]


def _weights(tile: _Tile, queries: Tensor, k_transposed: Tensor, mask: Tensor) -> Tensor:
    """A tile's softmax, [KV heads, queries x heads of the group, keys]."""
    scores, count = multiply_batches(queries, k_transposed[..., tile.keys]), tile.padded_count
    scores.unflatten(1, (count, -1))[..., -count:].add_(mask[:count, :, :count])
    return torch.softmax(scores, -1, out=scores)


class _Attention(torch.autograd.Function):
    """Some tensors are held transposed, because a product is slower where its second factor is a transposed view."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[_Tile], scale: float, keep: bool) -> Tensor:
        output, num_kv_heads, mask = q.new_empty(q.shape), k.shape[1], _causal_mask(q)
        mixed, by_group = _grouped(output, num_kv_heads), _grouped(q, num_kv_heads)
        k_transposed, values = (
            _transposed(k).mul_(scale),
            nn.functional.pad(v.transpose(0, 1), (0, 0, 0, _KEY_MULTIPLE)),
        )
        kept = []
        for tile in tiles:
            queries = tile.take(by_group)
            weights = _weights(tile, queries, k_transposed, mask)
            tile.put(mixed, multiply_batches(weights, values[:, tile.keys]))
            kept += [queries, weights if keep else None]
        ctx.save_for_backward(k_transposed, values, *kept)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        k_transposed, values, *kept = ctx.saved_tensors
        k, v_transposed, mask = k_transposed.mT.contiguous(), values.mT.contiguous(), _causal_mask(grad)
        grad_q, grad_k, grad_v = grad.new_empty(grad.shape), *map(torch.zeros_like, (k_transposed, v_transposed))
        grad, grad_by_group = _grouped(grad, len(k)), _grouped(grad_q, len(k))
        for tile, queries, weights in zip(ctx.tiles, kept[::2], kept[1::2], strict=True):
            if weights is None:
                weights = _weights(tile, queries, k_transposed, mask)
            grad_mixed = tile.take(grad)
            grad_v[..., tile.keys].add_(multiply_batches(grad_mixed.mT, weights))
            grad_weights = multiply_batches(grad_mixed, v_transposed[..., tile.keys])
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_k[..., tile.keys].add_(multiply_batches(queries.mT, grad_scores), alpha=ctx.scale)
            tile.put(grad_by_group, multiply_batches(grad_scores, k[:, tile.keys]))
        grad_k, grad_v = (each[..., :-_KEY_MULTIPLE].permute(2, 0, 1) for each in (grad_k, grad_v))
        return grad_q, grad_k, grad_v, None, None, None
