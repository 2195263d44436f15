"""What the families that also see have in common."""

from dataclasses import replace
from typing import Any, TypeVar

from tuner.core.images import VisionSpec
from tuner.models.decoder import DecoderArchitecture
from tuner.models.hf_config import HFConfig

A = TypeVar("A", bound=DecoderArchitecture)


def with_vision(a: A, hf: HFConfig, default_image_token: int, **details: Any) -> A:
    """A copy that can take pictures, if config.json describes a tower."""
    if hf.get("vision_config") is None:
        return a
    token = hf.get("image_token_id", hf.get("image_token_index", default_image_token))
    return replace(
        a, vision=VisionSpec(model_type=hf.get("model_type"), image_token_id=token, config=hf.values, **details)
    )
