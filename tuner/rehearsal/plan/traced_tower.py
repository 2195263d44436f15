"""A plan's vision tower. Its weights are traced like any other. Its activations are worked out from its sizes."""

from typing import Any

import torch
from torch import Tensor

from tuner.config import Config
from tuner.core.batch import Row, TokenSequence
from tuner.core.images import ImageSpan, Picture
from tuner.core.model_inputs import ModelInputs
from tuner.models.vision.image_encoder import ImageEncoder

PICTURE_TOKENS = 1120  # the most that Gemma 4 makes of one, and more than SmolVLM's 17 tiles


def fullest_spans(row: Row, sequence: TokenSequence) -> list[ImageSpan]:
    """All but a sequence's ends is pictures, no two of which are the same. Their pixels are never asked for."""
    end = len(sequence.tokens) - 1
    return [
        ImageSpan(Picture(f"{sequence.id} {start}", None), start, min(start + PICTURE_TOKENS, end))  # type: ignore[arg-type]
        for start in range(1, end, PICTURE_TOKENS + 1)
    ]


def traced_features(cfg: Config, encoder: ImageEncoder, picture: Picture, inputs: ModelInputs, like: Tensor) -> Tensor:
    """In place of `ImageEncoder.features`: it takes as much memory, and computes nothing."""
    tokens = next(span.stop - span.start for span in inputs.batch.images if span.picture == picture)
    sizes = encoder.tower.sizes
    patches, kept = tokens * sizes.patches_per_token, 0
    if encoder.trains(projector=False):
        kept = patches * sizes.layers * sizes.layer_activations
    elif encoder.trains(tower=False):
        kept = 2 * patches * sizes.hidden_size * sizes.outputs
    recomputed = kept if cfg.enable_activation_checkpointing else 0
    shape = tokens, like.shape[1] * sizes.outputs
    return _Allocations.apply(like, shape, patches * sizes.layer_activations, kept - recomputed, recomputed)


class _Allocations(torch.autograd.Function):
    """Amounts are in values. `working` is one layer's, `kept` lasts until the backward pass, and `recomputed` not."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, shape: tuple[int, int], working: int, kept: int, recomputed: int) -> Tensor:
        ctx.save_for_backward(like.new_empty(kept))
        like.new_empty(working)
        ctx.in_backward = working + recomputed if kept or recomputed else 0
        return like.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:  # type: ignore[override]
        grad.new_empty(ctx.in_backward)
        return (None,) * 5
