"""Attention in which a picture's tokens also see those that follow them in the same picture, as in Gemma.

The causal kernels run as usual. The pictures' queries are then computed again, and replace their causal results.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tuner.core.batch import Batch
from tuner.core.model_inputs import ModelInputs


class ImageBlock(NamedTuple):
    """An unbroken run of placeholders: a picture, or one crop of it."""

    segment: int
    start: int  # in the batch's tokens
    stop: int
    position: int  # of the first, in its sequence


class ImageQueries(NamedTuple):
    """The blocks in which this rank has queries."""

    blocks: list[ImageBlock]
    rows: list[Tensor]  # for each block, this rank's queries in it, among its tokens
    positions: list[Tensor]  # of those queries


def image_queries(inputs: ModelInputs, image_token_id: int) -> ImageQueries:
    if "image_queries" not in inputs.shared:
        found, length = ImageQueries([], [], []), len(inputs.tokens)
        for block in _blocks(inputs.batch, image_token_id):
            places = inputs.slots[block.start : block.stop] - inputs.cp.rank * length
            if len(own := np.flatnonzero((places >= 0) & (places < length))):
                found.blocks.append(block)
                found.rows.append(_on_device(places[own], inputs))
                found.positions.append(_on_device(block.position + own, inputs))
        inputs.shared["image_queries"] = found
    return inputs.shared["image_queries"]


def seen_positions(block: ImageBlock, window: int | None) -> range:
    """Of the keys that any of its queries sees. A window limits how far back a query looks, and not how far ahead."""
    return range(max(0, block.position - window + 1) if window else 0, block.position + block.stop - block.start)


def key_index(inputs: ModelInputs, blocks: list[ImageBlock], window: int | None) -> Tensor:
    """Picks each block's keys, end to end, out of all context-parallel ranks' tokens."""
    if (name := ("image_keys", window)) not in inputs.shared:
        places = [_history(inputs.batch, block)[seen_positions(block, window).start :] for block in blocks]
        inputs.shared[name] = _on_device(inputs.slots[np.concatenate(places)], inputs)
    return inputs.shared[name]


def attend_within_images(
    causal: Tensor, q: Tensor, k: Tensor, v: Tensor, queries: ImageQueries, scale: float, window: int | None
) -> Tensor:
    """`causal` with the pictures' rows replaced. `k` and `v` have each block's `seen_positions`, end to end."""
    seen = [seen_positions(block, window) for block in queries.blocks]
    rows, lengths, outputs = torch.cat(queries.rows), list(map(len, seen)), []
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))  # a mask rules out grouped kernels
    parts = zip(q[rows].split(list(map(len, queries.rows))), k.split(lengths), v.split(lengths), strict=True)
    for part, keys, positions in zip(parts, seen, queries.positions, strict=True):
        mask = None
        if window and len(keys) > window:
            mask = torch.arange(keys.start, keys.stop, device=q.device) > positions[:, None] - window
        a, b, c = (x.transpose(0, 1)[None] for x in part)
        outputs.append(nn.functional.scaled_dot_product_attention(a, b, c, mask, scale=scale)[0].transpose(0, 1))
    return causal.index_copy(0, rows, torch.cat(outputs))


def _blocks(batch: Batch, image_token_id: int) -> list[ImageBlock]:
    blocks, starts = [], [segment.start for segment in batch.segments]
    for span in batch.images:
        flags = np.pad(batch.tokens.numpy()[span.start : span.stop] == image_token_id, 1)
        for start, stop in (span.start + np.flatnonzero(np.diff(flags))).reshape(-1, 2).tolist():
            blocks.append(ImageBlock(bisect_right(starts, start) - 1, start, stop, int(batch.position_ids[start])))
    return [block for block in blocks if block.stop - block.start > 1]  # a single token has none after it


def _history(batch: Batch, block: ImageBlock) -> np.ndarray:
    """The places in the batch of its sequence's tokens, from the first to the block's last."""
    segment = batch.segments[block.segment]
    parts = [np.arange(segment.start, block.stop)]
    while segment.parent >= 0:
        segment = batch.segments[segment.parent]
        parts.append(np.arange(segment.start, segment.start + segment.length))
    return np.concatenate(parts[::-1])


def _on_device(values: np.ndarray, inputs: ModelInputs) -> Tensor:
    return torch.from_numpy(values).to(inputs.tokens.device, non_blocking=True)
