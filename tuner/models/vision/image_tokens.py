"""Putting pictures' features in the places of their placeholders, among the tokens that this rank has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.images import ImageSpan, Picture
from tuner.core.model_inputs import ModelInputs
from tuner.errors import UserError
from tuner.models.vision.image_encoder import FEATURE_MAKER, ImageEncoder


class ImageFeatures(NamedTuple):
    rows: Tensor  # [placeholders], in this rank's hidden states
    values: Tensor  # [placeholders, width]


def placeholders_of(batch: Batch, span: ImageSpan, image_token_id: int) -> np.ndarray:
    """Their places in the batch's tokens."""
    return span.start + np.flatnonzero(batch.tokens.numpy()[span.start : span.stop] == image_token_id)


def is_placeholder(inputs: ModelInputs, image_token_id: int) -> Tensor:
    """For each of `inputs.tokens`. The same id outside a picture is text."""
    if "is_placeholder" not in inputs.shared:
        flags = np.zeros(len(inputs.tokens), bool)
        for span in inputs.batch.images:
            own = _own_places(inputs, placeholders_of(inputs.batch, span, image_token_id))
            flags[own[(own >= 0) & (own < len(flags))]] = True
        inputs.shared["is_placeholder"] = torch.from_numpy(flags).to(inputs.tokens.device, non_blocking=True)
    return inputs.shared["is_placeholder"]


def image_features(encoder: ImageEncoder, inputs: ModelInputs, image_token_id: int, x: Tensor) -> ImageFeatures | None:
    """For the placeholders among the hidden states `x`, if there are any. Each picture is encoded once."""
    encoded: dict[Picture, Tensor] = {}
    rows, values = [], []
    for span in inputs.batch.images:
        places = _own_places(inputs, placeholders_of(inputs.batch, span, image_token_id))
        places -= inputs.sequence_parallel.rank * len(x)
        own = np.flatnonzero((places >= 0) & (places < len(x)))
        if not len(own):
            continue
        if span.picture not in encoded:
            encoded[span.picture] = FEATURE_MAKER.current(encoder, span.picture, inputs, x)
        features = encoded[span.picture]
        if len(features) != len(places):
            raise UserError(
                f"The vision tower makes {len(features):,} tokens of a picture for which the image processor left "
                f"room for {len(places):,}.\nRemove what vision.processor changes, or restore the model's own "
                "processor files."
            )
        rows.append(places[own])
        values.append(features if len(own) == len(places) else features[_on_device(own, x)])
    return ImageFeatures(_on_device(np.concatenate(rows), x), torch.cat(values)) if rows else None


def with_gradients_for(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """`x`, whose backward pass gives each parameter a gradient of zeros, at least.

    Ranks sum the same gradients, so one that has only text must bring the tower's too.
    """
    return _ZeroGradients.apply(x, *parameters) if parameters and torch.is_grad_enabled() else x


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return grad, *(torch.zeros_like(each) if each.grad is None else None for each in ctx.parameters)


def _own_places(inputs: ModelInputs, places: np.ndarray) -> np.ndarray:
    """From places in the batch to places in `inputs.tokens`. Other CP ranks' tokens lie outside those."""
    return inputs.slots[places] - inputs.cp.rank * len(inputs.tokens)


def _on_device(index: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(index).to(like.device, non_blocking=True)
