"""A model's layers and sizes, as read from its config.json, and what follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tuner.core.images import VisionSpec
from tuner.core.layer_spec import Feature, LayerSpec, Routing, Shrinker, SublayerSpec


class Quantization(NamedTuple):
    """How a model's published files hold its matrices. They are dequantised as they are read."""

    method: Literal["fp8", "mxfp4"]
    block: tuple[int, int] | None = None  # the rows and columns that share an FP8 scale. None: the whole matrix


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What is known of any model before it is built. `tuner.models` subclasses it with what building needs."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    tied_embeddings: bool
    # What stands for "model." and "lm_head." in the class that config.json names, which may also have a vision tower.
    module_prefixes: tuple[str, str] = ("model.", "lm_head.")
    quantization: Quantization | None = None
    vision: VisionSpec | None = None  # None: tune can't give this model pictures
    has_tower: bool = False  # it is built with its tower and projector, as only a job with images needs

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def sublayers(self) -> list[SublayerSpec]:
        """Every layer's token mixer and feed-forward, in order."""
        return [sublayer for layer in self.layers for sublayer in layer.sublayers]

    @property
    def routings(self) -> list[Routing]:
        """Of each layer that has routed experts, in order."""
        return [routing for layer in self.layers if (routing := layer.feed_forward.routing)]

    def supports(self, feature: Feature) -> bool:
        return self.why_not(feature) is None

    def why_not(self, feature: Feature) -> str | None:
        """Why the model lacks a feature, in words that can follow its name. None if it has the feature."""
        for sublayer in self.sublayers:
            if feature not in sublayer.features:
                return f"has {sublayer.kind} layers, which do not support {feature.name.lower().replace('_', ' ')}"
        return None

    @property
    def can_skip_blocks(self) -> bool:
        """Whether a stage can run without the blocks before it, as a plan's samples do."""
        return self.supports(Feature.PIPELINE_PARALLEL)

    def shrunk_config(self, config: Mapping[str, Any], shrinker: Shrinker) -> dict[str, Any]:
        """The language model's `config` with small layers. Its vocabulary and its depth are already small."""
        small = dict(config)
        for sublayer in self.sublayers:
            small.update(sublayer.shrunk_config(small, shrinker))
        return small

    @property
    def parameter_count(self) -> int:
        """The parameters of the matrices, which is close enough to size memory and disk."""
        return self.table_parameter_count + sum(each.parameter_count for each in self.sublayers)

    @property
    def table_parameter_count(self) -> int:
        """Of the embeddings and the head."""
        return (1 if self.tied_embeddings else 2) * self.vocab_size * self.hidden_size

    @property
    def expert_parameter_count(self) -> int:
        """Those of `parameter_count` that expert parallelism shares out."""
        return sum(routing.expert_parameters for routing in self.routings)

    @property
    def max_tp(self) -> int:
        """The highest TP degree at which every rank has a part of every token mixer."""
        return min(layer.mixer.max_tp for layer in self.layers)

    @property
    def long_from(self) -> int | None:
        """The length from which a sequence is computed differently, from its first token on, as under LongRoPE."""
        return next((layer.mixer.long_from for layer in self.layers if layer.mixer.long_from), None)

    def cache_bytes(self, tokens: int, tp: int, itemsize: int) -> int:
        """What one rank holds while it generates a sequence of that many tokens."""
        return sum(layer.mixer.cache_bytes(tokens, tp, itemsize) for layer in self.layers)

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that tell a user what the model is, by their titles. Where layers differ, the first one's."""
        sizes = {"layers": self.num_layers, "hidden size": self.hidden_size}
        for sublayer in self.sublayers:
            sizes |= {title: size for title, size in sublayer.sizes.items() if title not in sizes}
        return sizes | {"vocabulary": self.vocab_size, "tied": self.tied_embeddings}
