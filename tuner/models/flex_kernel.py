"""Attention with a soft cap on its scores or with sinks, as one compiled kernel: torch's flex attention."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from tuner.core.hardware import hardware
from tuner.core.model_inputs import Spans
from tuner.models.attention_kernels import eager_attention
from tuner.models.kernel_check import Heads, find_fault

log = logging.getLogger("tuner")
_BLOCK = 128  # queries and keys


def can_flex(q: Tensor, k: Tensor, scale: float, window: int | None, cap: float | None, has_sinks: bool) -> bool:
    """It has no backward pass on CPU. For a single block of queries torch would compile another kernel."""
    is_on_gpu = hardware().is_real and hardware().is_cuda(q)
    return is_on_gpu and len(q) > _BLOCK and _passes_check(Heads.of(q, k), scale, window, cap, has_sinks)


def flex(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """`q` and the result are [queries, heads, head_dim]; `k` and `v` are [keys, KV heads, head_dim]."""
    q, k, v = (x.transpose(0, 1).contiguous()[None] for x in (q, k, v))
    settings = {"score_mod": _soft_cap(cap) if cap else None, "block_mask": mask, "scale": scale, "enable_gqa": True}
    if sinks is None:
        return _compiled()(q, k, v, **settings)[0].transpose(0, 1)
    # Flex attention differentiates its log-sum-exp. Flash attention doesn't, so its q and k would get wrong gradients.
    mixed, extras = _compiled()(q, k, v, **settings, return_aux=AuxRequest(lse=True))
    left_to_keys = (extras.lse[0] - sinks[:, None]).sigmoid()
    return (mixed[0] * left_to_keys[..., None].to(mixed.dtype)).transpose(0, 1)


def block_mask(spans: Spans, window: int | None, device: torch.device) -> BlockMask:
    """Each query sees one run of keys, so the blocks follow from the runs' ends, and no whole mask is made."""
    queries, keys = sum(spans.query_lengths), sum(spans.key_lengths)
    key_stops, query_stops = np.cumsum(spans.key_lengths), np.cumsum(spans.query_lengths)
    last = np.arange(queries) + np.repeat(key_stops - query_stops, spans.query_lengths)
    first = np.repeat(key_stops - spans.key_lengths, spans.query_lengths)
    if window:
        first = np.maximum(first, last - window + 1)
    # The kernel also asks about the places that fill up the last block.
    first, last = (np.pad(each, (0, -queries % _BLOCK), mode="edge") for each in (first, last))

    first_block, last_block = first[::_BLOCK] // _BLOCK, last[_BLOCK - 1 :: _BLOCK] // _BLOCK
    key_blocks = -(-keys // _BLOCK)
    blocks = (first_block[:, None] + np.arange(key_blocks)) % key_blocks  # only the first `counts` of a row are read
    first_key, last_key, counts, indices = (
        torch.from_numpy(each.astype(np.int32)).to(device, non_blocking=True)
        for each in (first, last, last_block - first_block + 1, blocks)
    )

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first_key[query] <= key) & (key <= last_key[query])

    return BlockMask.from_kv_blocks(
        counts[None, None], indices[None, None], BLOCK_SIZE=_BLOCK, mask_mod=is_visible, seq_lengths=(queries, keys)
    )


@cache
def _passes_check(heads: Heads, scale: float, window: int | None, cap: float | None, has_sinks: bool) -> bool:
    sinks = torch.linspace(0, 5, heads.num_heads, device=heads.device) if has_sinks else None

    def kernel(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
        return flex(q, k, v, block_mask(spans, window, q.device), scale, cap, sinks)

    reference = partial(eager_attention, scale=scale, window=window, cap=cap, attention_dropout=None, sinks=sinks)
    if fault := find_fault(kernel, reference, heads):
        log.warning(f"Computing attention without flex attention, which is slower. {fault}")
    return fault is None


@cache
def _soft_cap(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: torch.tanh(score / cap) * cap


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention)
