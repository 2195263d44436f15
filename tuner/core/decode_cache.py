"""What generation asks of a model's cache, whatever its layers keep there."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn


class TokenRange(NamedTuple):
    """The positions of one slot's sequence that a pass computes. The cache has all before them."""

    slot: int
    start: int
    stop: int


class DecodeCache(Protocol):
    """What earlier passes computed for the sequences that are being generated, each in a slot of its own."""

    def begin(self, runs: Sequence[TokenRange]) -> None:
        """Say what the next pass's tokens are."""

    def reserve(self, tokens: int) -> int:
        """Make room for that many tokens in each slot, and return the room. Memory moves only when that changes."""

    def begin_static(self, positions: Tensor) -> None:
        """The next pass has one token for each of the first slots, and its shapes depend on the room alone."""

    def share_prefix(self, length: int) -> None:
        """The first slot holds just these tokens. From now on, a run in any slot may start where they end."""

    def copy(self, source: int, destination: int | slice, length: int) -> None:
        """Give other slots the sequence in the slot `source`, which has `length` tokens."""

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Keep this pass's keys and values, and attend to all of the layer's. Each is [tokens, heads, head_dim]."""
