"""Attention for one new token of each sequence, whose keys lie in several tiers of a cache.

The queries that share a slot stand side by side, as do the query heads of one KV head. So each key is read once, and
none is copied. One softmax then spans the scores from all tiers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.models.attention_kernels import softmax_with_sinks


class TierView(NamedTuple):
    """The part of a tier that a pass reads. The tensors are those of `TierReaders`, on the device."""

    tier: int
    rows: range
    length: int  # of the longest of those slots
    nearest: int  # no token is fewer positions than this past the start of the slot that it sees
    starts: Tensor
    stops: Tensor
    tokens: Tensor | None = None  # with `seats`, the seating. The first tier has none: slot n is token n's
    seats: Tensor | None = None

    def seen(self, window: int | None) -> slice:
        """The places in its slots that any token's window reaches."""
        return slice(min(max(0, self.nearest + 1 - window), self.length - 1) if window else 0, self.length)


class SingleQueries:
    """One pass's. What its layers have in common is made once, on the device."""

    def __init__(self, views: Sequence[TierView]) -> None:
        self._views = views
        self._masks: dict[int | None, Tensor] = {}
        self._seatings: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def attend(self, layer: Any, q: Tensor, tiers: Sequence[Sequence[Tensor]], sinks: Tensor | None) -> Tensor:
        """From and to [tokens, heads, head_dim]. A tier is keys and values, each [slots, KV heads, room, head_dim]."""
        keys, values = [], []
        for view in self._views:
            part = slice(view.rows.start, view.rows.stop), slice(None), view.seen(layer.window)
            keys.append(tiers[view.tier][0][part])
            values.append(tiers[view.tier][1][part])
        grouped, mask, cap = q.unflatten(1, (keys[0].shape[1], -1)), self._mask(layer.window, q), layer.spec.softcap
        if len(keys) == 1 and not cap and sinks is None:
            mixed = nn.functional.scaled_dot_product_attention(grouped, keys[0], values[0], mask, scale=layer.scale)
            return mixed.flatten(1, 2)
        scores = torch.cat([self._multiply(v, grouped, k.mT) for v, k in zip(self._views, keys, strict=True)], dim=3)
        if cap:
            scores = torch.add(mask, (scores * (layer.scale / cap)).tanh(), alpha=cap)
        else:
            scores = torch.add(mask, scores, alpha=layer.scale)
        weights = softmax_with_sinks(scores, None if sinks is None else sinks.view(grouped.shape[1:3])).to(q.dtype)
        by_tier = weights.split_with_sizes([each.shape[2] for each in keys], dim=3)
        mixed, *others = (self._multiply(*each) for each in zip(self._views, by_tier, values, strict=True))
        for other in others:
            mixed += other
        return mixed.flatten(1, 2).to(q.dtype)

    def _multiply(self, view: TierView, x: Tensor, matrices: Tensor) -> Tensor:
        """Each token's [KV heads, group, n] times its slot's [KV heads, n, m]. The result is in fp32."""
        tokens, heads, group, width = x.shape
        matrices = matrices.flatten(0, 1)
        if view.tokens is None:
            return _fp32_product(x.flatten(0, 1), matrices).view(tokens, heads, group, -1)
        to_seats, to_tokens = self._seating(view, heads)
        seated = x.flatten(0, 1).index_select(0, to_seats).view(len(matrices), -1, width)
        product = _fp32_product(seated, matrices).view(len(to_seats), -1)
        return product.index_select(0, to_tokens).view(tokens, heads, group, -1)

    def _seating(self, view: TierView, heads: int) -> tuple[Tensor, Tensor]:
        """Indices from [tokens x KV heads] to [rows x KV heads x seats], and back."""
        if (key := (view.tier, heads)) not in self._seatings:
            assert view.tokens is not None and view.seats is not None
            head, per_row = torch.arange(heads, device=view.seats.device), view.tokens.shape[1]
            row, seat = view.seats[:, None] // per_row, view.seats[:, None] % per_row
            to_seats, to_tokens = view.tokens[:, None] * heads + head[:, None], (row * heads + head) * per_row + seat
            self._seatings[key] = to_seats.flatten(), to_tokens.flatten()
        return self._seatings[key]

    def _mask(self, window: int | None, q: Tensor) -> Tensor:
        """To add to the scores, [tokens, 1, 1, the keys of all tiers]."""
        if window not in self._masks:
            parts = []
            for view in self._views:
                seen = view.seen(window)
                positions = view.starts[:, None] + torch.arange(seen.start, seen.stop, device=q.device)
                parts.append(positions >= view.stops[:, None])
                if window:
                    parts[-1] |= positions < self._views[0].stops[:, None] - window
            hidden = torch.cat(parts, dim=1)[:, None, None]
            self._masks[window] = q.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
        return self._masks[window]


def _fp32_product(a: Tensor, b: Tensor) -> Tensor:
    """Scores that were rounded to bf16 would be further from those of training, whose kernels keep them in fp32."""
    if a.dtype == torch.float32:
        return torch.bmm(a, b)
    return torch.bmm(a, b, torch.float32) if hardware().is_cuda(a) else torch.bmm(a.float(), b.float())
