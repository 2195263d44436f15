"""The checkpoint's own image processor, from transformers, with the user's changes."""

import importlib
import json
from functools import cache, cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from tuner.config.schema.training import VisionConfig
from tuner.core import atomic_files
from tuner.core.images import Pixels, VisionSpec
from tuner.core.libraries import quiet_torchao
from tuner.core.model_source import ModelSource
from tuner.core.terminal import printable
from tuner.data.images.families import FAMILIES, ImageTokens
from tuner.data.images.image_file import MAX_PIXELS, ImageFile
from tuner.data.notes import RowError
from tuner.data.token_cache import digest_of
from tuner.errors import UserError, did_you_mean, how_to_install

PROCESSOR_FILES = _WHOLE, _IMAGES = "processor_config.json", "preprocessor_config.json"
_VIDEOS = "video_preprocessor_config.json"  # never read here, but the whole processor loads it
_NEAREST = 0  # Pillow's quickest filter
_SIZES_KEPT = 10_000
_QWEN_SIZES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # two spellings of the same


class ImageLayout(NamedTuple):
    """What an image becomes. It follows from the image's size alone."""

    width: int
    height: int
    text: str  # in place of the chat template's placeholder
    tokens: int  # in that text, which features replace
    grid: tuple[int, int] | None  # their rows and columns, for multi-axis positions


class ImageProcessor:
    """Rank 0 builds it, and any rank may get it. It imports transformers when it meets its first image."""

    def __init__(self, keys: VisionConfig, source: ModelSource, vision: VisionSpec, tokens: ImageTokens | None) -> None:
        self._keys, self._owner, self._vision, self._tokens = keys, source.describe(), vision, tokens
        self._family = FAMILIES[vision.model_type]
        self._stored = {name: atomic_files.read_json(source.folder / name) for name in (_WHOLE, _IMAGES, _VIDEOS)}
        self._own = self._stored[_WHOLE].get("image_processor") or self._stored[_IMAGES]
        self._settings = _overridden(self._own, keys.processor)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}

    @cached_property
    def digest(self) -> str:
        """Of all that decides an image's pixels and tokens."""
        config = self._vision.config
        per_token = config.get("mm_tokens_per_image"), self._has_tiles and self._tile_step
        return digest_of(self._vision.model_type, self._settings, self._tokens, per_token)

    @property
    def tokens(self) -> ImageTokens:
        if self._tokens is None:
            raise UserError(
                f"{self._owner}, whose config.json names tokens for images that the tokenizer lacks. "
                "Use the model's own tokenizer."
            )
        return self._tokens

    @property
    def token_id(self) -> int:
        return self._vision.image_token_id

    def pixels(self, file: ImageFile) -> Pixels:
        """Raises RowError."""
        process = self._processor
        from tuner.data.images.decoding import decode

        return dict(process([decode(file)], return_tensors="pt"))

    def layout(self, file: ImageFile) -> ImageLayout:
        """It decodes the image, and so finds a damaged one. Raises RowError."""
        self.check()
        from tuner.data.images.decoding import checked_size

        width, height = checked_size(file)
        try:
            return self._layouts(width, height)
        except ValueError as error:
            raise RowError(
                f"The model's processor refuses the image {file.name}, of {width} x {height} pixels: {error}"
            ) from None

    def check(self) -> None:
        """Refuse a processor that is missing, or whose settings don't work."""
        _ = self._processor

    def files(self) -> dict[str, bytes]:
        """The processor's files as it was trained with, for an export."""
        whole, images = dict(self._stored[_WHOLE]), self._stored[_IMAGES]
        if self._keys.processor:
            images = images and self._settings
            if "image_processor" in whole:
                whole["image_processor"] = self._settings
            if self._has_tiles:
                whole["image_seq_len"] = self._tile_tokens(self._processor)
            if "max_soft_tokens" in self._keys.processor:
                whole["image_seq_length"] = self._settings["max_soft_tokens"]
        files = self._stored | {_WHOLE: whole, _IMAGES: images}
        return {name: atomic_files.json_bytes(each) for name, each in files.items() if each}

    @property
    def _has_tiles(self) -> bool:
        return "do_image_splitting" in self._family.settings

    @cached_property
    def _processor(self) -> Any:
        if not self._own:
            raise UserError(f"{self._owner}, which has no {_IMAGES}, so it does not say how to read images.")
        kind = _from_transformers(self._family.image_processor)
        described = printable(self._keys.describe("processor") if self._keys.processor else self._owner)
        for name in self._keys.processor:
            if name not in self._family.settings:
                raise UserError(
                    f"{described}, but {printable(name)} is no setting that this model's images can change."
                    f"{did_you_mean(name, self._family.settings)}\nThey are {', '.join(self._family.settings)}."
                )
        from huggingface_hub.dataclasses import validate_typed_dict
        from PIL import Image

        try:
            validate_typed_dict(kind.valid_kwargs, dict(self._keys.processor))
            # Gemma 3's whole processor turns the cropping off, whatever the file says.
            uncropped = {"do_pan_and_scan": False} if "do_pan_and_scan" in self._settings else {}
            processor = kind(**json.loads(json.dumps(self._settings | uncropped)))
            self._check_sizes(processor)
            if self._keys.processor:
                tried = processor([Image.new("RGB", (64, 64))], return_tensors="pt")
                if not tried["pixel_values"].isfinite().all():
                    raise ValueError("the pixels would not be finite")
        except Exception as error:  # the library checks some settings, and trips over the others
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"{described}, with which the image processor does not work: {printable(cause)}") from None
        return processor

    def _check_sizes(self, processor: Any) -> None:
        for name in ("size", "max_image_size"):
            given = self._keys.processor.get(name)
            known = dict(getattr(type(processor), name, None) or {})
            if given is not None and not (isinstance(given, dict) and given.keys() <= known.keys()):
                raise ValueError(f"{name} takes {' and '.join(known)}, as in {json.dumps(known)}")
        if self._has_tiles:
            side, step = processor.max_image_size["longest_edge"], self._tile_step
            if side < step or side % step or side**2 > MAX_PIXELS:
                raise ValueError(f"max_image_size.longest_edge must be a multiple of {step}, for this tower")
        elif "max_pixels" in self._family.settings:
            least, most = processor.size.shortest_edge, processor.size.longest_edge
            if not 0 < least <= min(most, MAX_PIXELS):
                raise ValueError(f"min_pixels is {least:,}, and must be above 0 and at most max_pixels, {most:,}")

    @property
    def _tile_step(self) -> int:
        """The side of the square of pixels that makes one token."""
        config = self._vision.config
        return config.get("vision_config", {}).get("patch_size", 32) * config.get("scale_factor", 2)

    def _tile_tokens(self, processor: Any) -> int:
        return (processor.max_image_size["longest_edge"] // self._tile_step) ** 2

    @cached_property
    def _layouts(self) -> Any:
        return lru_cache(_SIZES_KEPT)(self._layout_of_size)

    def _layout_of_size(self, width: int, height: int) -> ImageLayout:
        """The processor itself is asked, about a blank image and without the work that changes no shape."""
        from PIL import Image

        processor, tokens = self._processor, self.tokens
        quick = {"resample": _NEAREST, "do_rescale": False, "do_normalize": False}
        tiles = {"return_row_col_info": True, "do_pad": False} if self._has_tiles else {}
        outputs = processor([Image.new("RGB", (width, height))], **quick, **tiles)
        # All that any family's `replace_image_token` reads of its processor.
        per_image = self._vision.config.get("mm_tokens_per_image", 256)
        whole = SimpleNamespace(
            image_processor=processor,
            image_token=tokens.image,
            boi_token=tokens.opening,
            eoi_token=tokens.closing,
            full_image_sequence=f"\n\n{tokens.opening}{tokens.image * per_image}{tokens.closing}\n\n",
            image_seq_len=self._has_tiles and self._tile_tokens(processor),
            fake_image_token="<fake_token_around_image>",
            global_image_tag="<global-img>",
            global_image_token="<global-img>",
        )
        text = _from_transformers(self._family.processor).replace_image_token(whole, outputs, 0)
        grid = None
        if "image_grid_thw" in outputs:
            _, rows, columns = (int(side) // processor.merge_size for side in outputs["image_grid_thw"][0])
            grid = rows, columns
        return ImageLayout(width, height, text, text.count(tokens.image), grid)


def _overridden(own: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for layer in (own, overrides):
        for key, value in sorted(layer.items(), key=lambda item: item[0] in _QWEN_SIZES):
            if key in _QWEN_SIZES:
                if value is None:
                    continue
                key, value = "size", {_QWEN_SIZES[key]: value}
            is_section = isinstance(value, dict) and isinstance(settings.get(key), dict)
            settings[key] = settings[key] | value if is_section else value
    return settings


@cache
def _from_transformers(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    try:
        with quiet_torchao():  # which transformers imports
            return getattr(importlib.import_module(f"transformers.models.{module}"), name)
    except ImportError as error:
        raise UserError(
            f"The rows have images, which need the extra `vision` ({error}).\n{how_to_install('vision')}."
        ) from None
