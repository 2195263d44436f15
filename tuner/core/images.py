"""Pictures in a sequence of tokens: what the data tells a model about them, and how the model asks for their values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

Pixels = Mapping[str, Tensor]
"""What transformers' image processor gives for one picture, under its own keys and with its batch dimension."""

# The towers and projectors, by their names beside the language model in transformers' classes.
VISION_MODULES = ("vision_model", "connector", "visual", "vision_tower", "multi_modal_projector", "embed_vision")
_FIRST_PICTURE_ID = 2**31  # above every vocabulary


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """What is known of a model's vision tower before it is built."""

    model_type: str  # of the whole model, such as "idefics3". It decides the tower and the image processor
    image_token_id: int  # the placeholder, which a picture's features replace
    config: Mapping[str, Any] = field(hash=False)  # the whole config.json
    deepstack_layers: int = 0  # after each of that many first blocks, further features are added at the placeholders
    lookup_token_id: int = 0  # is looked up in a placeholder's stead, which only per-layer embeddings show


def is_vision_name(name: str) -> bool:
    """Whether a module or a tensor belongs to a tower or a projector, by its name in a model or in its files."""
    return name.removeprefix("model.").partition(".")[0] in VISION_MODULES


class FrozenEncoder(NamedTuple):
    """The part of a model's work on a picture that training does not change."""

    key: str  # a digest of all that decides its result, besides the pixels: its weights, settings and precision
    encode: Callable[[Pixels], Tensor]  # takes pixels on the host, and gives one tensor on the model's device


class PictureStore(Protocol):
    """Where a run's pictures come from. Only ranks that need a picture ask for it, so nothing here is collective."""

    def expect(self, pictures: Iterable["Picture"]) -> None:
        """Say which pictures will be asked for next, in order, so that they can be read ahead."""

    def pixels(self, picture: "Picture") -> Pixels:
        """The decoded and processed picture, on the host. A tower that trains asks for this."""

    def features(self, picture: "Picture", encoder: FrozenEncoder) -> Tensor:
        """`encoder.encode` of the pixels, or the same values from an earlier call, on any device."""


@dataclass(frozen=True)
class Picture:
    """A picture that is not yet decoded. Two are equal if their content is, since a run has one image processor."""

    digest: str  # of its file's bytes
    store: PictureStore = field(compare=False, repr=False)
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, for a model with multi-axis positions only


class ImageSpan(NamedTuple):
    """A picture's tokens, from its first placeholder to just after its last. None of them is trained or cut off.

    Its features replace the placeholders, in order. Other tokens in between, such as the names of tiles, stay text.
    """

    picture: Picture
    start: int
    stop: int

    def shifted(self, by: int) -> "ImageSpan":
        return ImageSpan(self.picture, self.start + by, self.stop + by)


def token_identities(sequences: Sequence[np.ndarray], images: Sequence[Sequence[ImageSpan]]) -> list[np.ndarray]:
    """The sequences, with an id of its own over each picture's span. Equal beginnings then have equal results."""
    digests = sorted({span.picture.digest for spans in images for span in spans})
    ids = {digest: _FIRST_PICTURE_ID + number for number, digest in enumerate(digests)}
    identities = list(sequences)
    for index, spans in enumerate(images):
        if spans:
            identities[index] = sequences[index].astype(np.int64)
            for span in spans:
                identities[index][span.start : span.stop] = ids[span.picture.digest]
    return identities


def multi_axis_positions(length: int, images: Sequence[ImageSpan]) -> np.ndarray:
    """M-RoPE's time, row and column for each token of one sequence, [length, 3]. `length` reaches past the spans.

    Text has one position on all axes. A picture counts its rows and columns from where the text has got to, and the
    text goes on after the picture's highest position.
    """
    positions = np.repeat(np.arange(length)[:, None], 3, axis=1)
    for picture, start, stop in images:
        if picture.grid is not None:
            positions[start:stop] = positions[start] + np.indices((1, *picture.grid)).reshape(3, -1).T
            positions[stop:] -= stop - start - max(picture.grid)
    return positions
