"""From an architecture to its model: tune's own decoder, or transformers' modules."""

from dataclasses import replace

import torch

from tuner.core.architecture import Architecture
from tuner.core.stage import Stage
from tuner.models.decoder import Decoder, DecoderArchitecture
from tuner.models.fallback.architecture import FallbackArchitecture
from tuner.models.fallback.stage import FallbackStage
from tuner.models.linked_decoder import LinkedArchitecture, LinkedDecoder


def build_stage(architecture: Architecture) -> Stage:
    """The whole model as one stage, with its parameters on the meta device."""
    if isinstance(architecture, FallbackArchitecture):
        return FallbackStage(architecture)
    assert isinstance(architecture, DecoderArchitecture)
    text = replace(architecture, has_tower=False)
    with torch.device("meta"):
        model = LinkedDecoder(text) if isinstance(text, LinkedArchitecture) else Decoder(text)
    if architecture.has_tower:
        model.add_tower()
    return model
