"""Causal attention over a flat run of tokens, in which each span of queries sees only its own keys.

Queries are [tokens, heads, head_dim]; keys and values may have fewer heads. A window counts the query's own token.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from tuner.core.hardware import hardware
from tuner.core.model_inputs import Spans
from tuner.models.kernel_check import Heads, find_fault
from tuner.models.short_attention import attend_short, is_short

log = logging.getLogger("tuner")
# torch 2.11 takes grouped KV heads without being asked, and has no such argument.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_QUERIES_AT_ONCE = 1024  # where a mask or the scores are held whole
_SCORES_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}  # the backward pass holds about eight fp32 copies of them
_FEWEST_QUERIES = 32  # fewer would make the products slow

# For a run of this rank's queries and the number of keys up to the last, a factor for each weight.
AttentionDropout = Callable[[slice, int], Tensor]


class _Tile(NamedTuple):
    """Some queries of one span, and the keys that they can see, [heads, tokens, head_dim]. Both end together."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    tokens: slice  # the queries, among this rank's
    skipped_keys: int  # of the span's, before the window

    def visible(self, window: int | None) -> Tensor:
        rows, columns = self.queries.shape[1], self.keys.shape[1]
        mask = torch.ones(rows, columns, dtype=torch.bool, device=self.keys.device).tril(columns - rows)
        return mask.triu(columns - rows - window + 1) if window else mask


def attend(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float, window: int | None) -> Tensor:
    """With the fastest kernel that the device has for these lengths."""
    if window and window >= max(spans.key_lengths):
        window = None
    if _has_flash_kernel(q):
        if hardware().is_real and hardware().cuda_capability(q)[0] == 9:
            _prefer_flash_attention_3(Heads.of(q, k))
        return _flash_attention(q, k, v, spans, scale, window)
    if not window and is_short(q, spans):
        return attend_short(q, k, v, spans, scale)
    if on_cuda := hardware().is_cuda(q):  # the memory-efficient kernel takes no grouped heads
        k, v = _ungrouped(k, q), _ungrouped(v, q)
    outputs = []
    for tile in _tiles(q, k, v, spans, window, _QUERIES_AT_ONCE if window else len(q)):
        rows, columns = tile.queries.shape[1], tile.keys.shape[1]
        if window and columns > window:
            mask: Tensor | None = tile.visible(window)
        else:  # is_causal aligns the first query with the first key, which is wrong where keys come before the queries
            mask = hardware().causal_mask(rows, columns)
        mixed = nn.functional.scaled_dot_product_attention(
            tile.queries[None],
            tile.keys[None],
            tile.values[None],
            attn_mask=mask,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=not on_cuda,
        )
        outputs.append(mixed.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def eager_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Spans,
    scale: float,
    window: int | None,
    cap: float | None,
    attention_dropout: AttentionDropout | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """For what fused kernels lack: a soft cap, sinks, and dropout whose masks do not change with the layout."""

    def mix(*parts: Tensor | slice | int) -> Tensor:
        tile = _Tile(*parts)  # type: ignore[arg-type]
        scores = (tile.queries @ tile.keys.mT).float() * scale
        if cap:
            scores = (scores / cap).tanh() * cap
        scores = scores.masked_fill(~tile.visible(window), -torch.inf)
        weights = softmax_with_sinks(scores, None if sinks is None else sinks[:, None])
        if attention_dropout:
            weights = (
                weights
                * attention_dropout(tile.tokens, tile.skipped_keys + tile.keys.shape[1])[..., tile.skipped_keys :]
            )
        return (weights.to(v.dtype) @ tile.values).transpose(0, 1)

    # Scores are computed again in the backward pass: kept, they would grow with the square of the length.
    widest = min(max(spans.key_lengths), window + _QUERIES_AT_ONCE) if window else max(spans.key_lengths)
    fitting = _SCORES_AT_ONCE[hardware().kind(q.device)] // (q.shape[1] * widest)
    max_queries = min(max(fitting, _FEWEST_QUERIES), _QUERIES_AT_ONCE)
    tiles = _tiles(q, _ungrouped(k, q), _ungrouped(v, q), spans, window, max_queries)
    return torch.cat([checkpoint(mix, *tile, use_reentrant=False, preserve_rng_state=False) for tile in tiles])


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Over the last dimension. A sink takes its share of the weight from the keys; `sinks` broadcasts to the others."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.expand(scores.shape[:-1])[..., None]], dim=-1).softmax(-1)[..., :-1]


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float, window: int | None) -> Tensor:
    bounds = spans.cu_seqlens_q, spans.cu_seqlens_k, max(spans.query_lengths), max(spans.key_lengths)
    return varlen_attn(q, k, v, *bounds, scale=scale, window_size=((window or 0) - 1, 0), **_GROUPED)  # type: ignore[return-value,arg-type]


@cache
def _prefer_flash_attention_3(heads: Heads) -> None:
    """On Hopper. The choice is the whole process's, so it is undone if it fails for any model's heads."""
    if not _activate_flash_attention_3() or nn.attention.current_flash_attention_impl() != "FA3":
        return
    for window in (None, 100):
        settings: dict[str, Any] = {"scale": heads.head_dim**-0.5, "window": window}
        reference = partial(eager_attention, **settings, cap=None, attention_dropout=None)
        if fault := find_fault(partial(_flash_attention, **settings), reference, heads):
            nn.attention.restore_flash_attention_impl()
            log.warning(f"Using FlashAttention 2, because FlashAttention 3 failed its check. {fault}")
            return
    log.info("Using FlashAttention 3.")


@cache
def _activate_flash_attention_3() -> bool:
    """Where it is installed, torch can take it back again, and the recipe has chosen no kernel itself."""
    if not find_spec("flash_attn_interface") or not hasattr(nn.attention, "restore_flash_attention_impl"):
        return False
    if nn.attention.current_flash_attention_impl() is not None:
        return False
    try:
        nn.attention.activate_flash_attention_impl("FA3")
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        log.warning(f"Using FlashAttention 2, because FlashAttention 3 is installed but does not load: {error}")
        return False
    return True


def _has_flash_kernel(q: Tensor) -> bool:
    fits = q.dtype == torch.bfloat16 and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    return fits and hardware().cuda_capability(q) >= (8, 0)


def _ungrouped(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _tiles(q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None, max_queries: int) -> Iterator[_Tile]:
    token = 0
    for span, keys, values in zip(
        q.split(spans.query_lengths), k.split(spans.key_lengths), v.split(spans.key_lengths), strict=True
    ):
        position = len(keys) - len(span)  # of the next query, among the span's keys
        for queries in span.split(max_queries) if len(span) > max_queries else [span]:
            seen = slice(max(0, position - window + 1) if window else 0, position + len(queries))
            parts = (queries, keys, values) if seen == slice(0, len(keys)) else (queries, keys[seen], values[seen])
            a, b, c = (x.transpose(0, 1) for x in parts)
            yield _Tile(a, b, c, slice(token, token + len(queries)), seen.start)
            token, position = token + len(queries), position + len(queries)
