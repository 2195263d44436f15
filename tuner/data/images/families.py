"""For each family with a tower: which of transformers' processors it has, and which tokens stand for an image."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers

from tuner.core.images import VisionSpec


class Family(NamedTuple):
    image_processor: str  # within transformers.models. The PIL ones need no torchvision
    processor: str  # likewise. Only its `replace_image_token` is used, since building it needs a video processor
    settings: tuple[str, ...]  # that `vision.processor` may change; the tower fixes the rest
    opening: str | None = None  # the keys of config.json with the ids of the tokens around an image
    closing: str | None = None
    written: tuple[str, ...] = ("image",)  # the tokens that a chat template writes for an image
    replaced: str = "image"  # the one of those that the processor replaces


_COLOURS = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_TILES = ("do_image_splitting", "size", "max_image_size", "do_resize", *_COLOURS)
_QWEN = Family(
    "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
    "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
    ("max_pixels", "min_pixels", "size", *_COLOURS),
    "vision_start_token_id",
    "vision_end_token_id",
    written=("opening", "image", "closing"),
)
FAMILIES = {
    "idefics3": Family(
        "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
        "idefics3.processing_idefics3.Idefics3Processor",
        _TILES,
    ),
    "smolvlm": Family(
        "smolvlm.image_processing_pil_smolvlm.SmolVLMImageProcessorPil",
        "smolvlm.processing_smolvlm.SmolVLMProcessor",
        _TILES,
    ),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": Family(
        "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil",
        "gemma3.processing_gemma3.Gemma3Processor",
        _COLOURS,
        "boi_token_index",
        "eoi_token_index",
        written=("opening",),
        replaced="opening",
    ),
    "gemma4": Family(
        "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil",
        "gemma4.processing_gemma4.Gemma4Processor",
        ("max_soft_tokens", *_COLOURS),
        "boi_token_id",
        "eoi_token_id",
    ),
}


class ImageTokens(NamedTuple):
    """As text."""

    image: str  # which a picture's features replace
    opening: str
    closing: str
    written: str  # by a chat template, for one image
    replaced: str  # the part of that which the processor expands

    @property
    def names(self) -> set[str]:
        return {self.image, self.opening, self.closing} - {""}


def image_tokens(vision: VisionSpec, backend: tokenizers.Tokenizer) -> ImageTokens | None:
    """None where the tokenizer lacks them, so that only rows with images are refused."""
    family = FAMILIES[vision.model_type]
    ids: Mapping[str, Any] = {
        "image": vision.image_token_id,
        **{part: vision.config.get(key) for part in ("opening", "closing") if (key := getattr(family, part))},
    }
    added = backend.get_added_tokens_decoder()
    if not all(index in added for index in ids.values()):
        return None
    names = {"opening": "", "closing": ""} | {part: added[index].content for part, index in ids.items()}
    return ImageTokens(
        **names, written="".join(map(names.__getitem__, family.written)), replaced=names[family.replaced]
    )
