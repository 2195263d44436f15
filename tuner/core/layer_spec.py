"""What a layer says about itself, so that no code outside `tuner.models` needs to know which kinds there are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import nn

LARGEST_BLOCK = 128  # features that share a quantisation scale, at most
_FEWEST_UNITS = 8


class Feature(Enum):
    """What a model may be unable to do."""

    TENSOR_PARALLEL = auto()
    CONTEXT_PARALLEL = auto()
    PIPELINE_PARALLEL = auto()  # `Stage.part` can cut out any run of blocks
    SHARED_PREFIXES = auto()
    CONTINUOUS_BATCHING = auto()  # `Stage.new_cache` works. Without it, `Stage.generate_batch` does
    # A pass of one token a slot decides nothing on the host, and can be made as a trial (`DecodeCache.trial`).
    STATIC_DECODING = auto()


class LinearSpec(NamedTuple):
    """One matrix of a layer, and how TP splits it."""

    in_features: int
    out_features: int
    style: str  # colwise splits the outputs, and rowwise the inputs
    bias: bool = False
    units: int | None = None  # equal pieces of that dimension, which no rank boundary cuts. None: `default_units`


class Routing(NamedTuple):
    """How a feed-forward sends tokens to its experts."""

    num_experts: int
    top_k: int
    expert_parameters: int  # of all its routed experts
    router_module: str  # its name in the block
    has_selection_bias: bool
    aux_loss_coef: float  # what config.json asks for


def default_units(width: int) -> int:
    """Ranks share a width in whole blocks, which are as large as possible while there are enough of them to share."""
    block = math.gcd(LARGEST_BLOCK, width)
    while block > 1 and width // block < _FEWEST_UNITS:
        block //= 2
    return width // block


class Shrinker(Protocol):
    """Chooses the sizes of a rehearsal's small model, so that they divide among the ranks as the real ones do."""

    window: int  # shorter than the rehearsal's rows

    def size(self, real: int, at_least: int, step: int = 1) -> int:
        """A size that leaves the same remainder as `real` among the ranks, and when divided by `step`."""

    def width(self, real: int, at_least: int) -> int:
        """Likewise for a width that TP splits in `default_units`."""


@dataclass(frozen=True, kw_only=True)
class SublayerSpec(ABC):
    """A token mixer or a feed-forward. Its module maps `(x, inputs)` to a tensor like `x`, [tokens, hidden size]."""

    kind: ClassVar[str]  # for messages, such as "attention"
    module_name: ClassVar[str]  # in the block, as Hugging Face names it
    features: ClassVar[frozenset[Feature]]  # those that it supports

    hidden_size: int

    @abstractmethod
    def build(self) -> nn.Module:
        """Its module, with uninitialised parameters."""

    @property
    @abstractmethod
    def linears(self) -> Mapping[str, LinearSpec]:
        """Its matrices, by module name."""

    @property
    def lora_targets(self) -> Sequence[LinearSpec]:
        """The matrices that `all-linear` adapts."""
        return list(self.linears.values())

    @property
    def parameter_count(self) -> int:
        """Of its matrices, which is close enough to size memory and disk."""
        return sum(linear.in_features * linear.out_features for linear in self.linears.values())

    @abstractmethod
    def activation_values(self, cp: int) -> float:
        """Roughly how many values it keeps for one token's backward pass, over all TP ranks, at CP degree `cp`."""

    @property
    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """The sizes that tell a user what it is, by their titles."""

    @abstractmethod
    def shrunk_config(self, config: Mapping[str, Any], shrinker: Shrinker) -> Mapping[str, Any]:
        """The changes to the language model's `config` that make it small."""

    def stored_forms(self) -> Mapping[str, Sequence[Sequence[str]]]:
        """By a parameter's name in the block: other ways in which files may hold it, each as its tensors' names."""
        return {}

    @abstractmethod
    def check(self, refuse: Callable[[str], Exception]) -> None:
        """Raise if the settings contradict each other. `refuse` makes an error about config.json from a predicate."""


@dataclass(frozen=True, kw_only=True)
class MixerSpec(SublayerSpec):
    """The part of a layer in which tokens see earlier ones."""

    @property
    @abstractmethod
    def flops_per_pair(self) -> Mapping[int | None, int]:
        """Training FLOPs for a token and one that it sees, by how many it sees at most. Weights are counted apart."""

    @property
    @abstractmethod
    def max_tp(self) -> int:
        """The highest TP degree at which every rank has some of its work."""

    @abstractmethod
    def cache_bytes(self, tokens: int, tp: int, itemsize: int) -> int:
        """What one rank holds while it generates a sequence of that many tokens."""

    @property
    def long_from(self) -> int | None:
        """The length from which a sequence is computed differently, from its first token on, as under LongRoPE."""
        return None


@dataclass(frozen=True, kw_only=True)
class FeedForwardSpec(SublayerSpec):
    """The part of a layer that works on each token alone."""

    @property
    def routing(self) -> Routing | None:
        """None without routed experts."""
        return None

    def active_share(self, shape: Sequence[int]) -> float:
        """The share of a weight of this shape that a token is multiplied by. It is below 1 for stacked experts."""
        return 1.0


@dataclass(frozen=True)
class LayerSpec:
    """Layers of one kind and size compare equal."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec

    @property
    def sublayers(self) -> tuple[SublayerSpec, ...]:
        return self.mixer, self.feed_forward
