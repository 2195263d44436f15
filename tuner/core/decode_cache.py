"""What generation asks of a model's cache, whatever its layers keep there.

A slot holds consecutive tokens of a sequence, and may continue another slot, its parent. So tokens that several
sequences begin with are held once. Slots of one size form a tier, and are numbered through all the tiers.
"""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor, nn


class Tier(NamedTuple):
    """The first tier has the sequences that are being generated. A slot's parent is in a later tier than itself."""

    slots: int
    tokens: int  # that each has room for


class TokenRange(NamedTuple):
    """The positions of one slot's sequence that a pass computes. The cache has all before them."""

    slot: int
    start: int
    stop: int


class DecodeCache(Protocol):
    """What earlier passes computed for the sequences that are being generated."""

    def assign(self, slot: int, parent: int | None, start: int) -> None:
        """Empty the slot for tokens from position `start` on. The parent must be filled in passes before the slot's."""

    def swap(self, first: int, second: int) -> None:
        """Exchange what two slots of the first tier hold."""

    def widen(self, tokens: int) -> None:
        """Give each slot of the first tier room for that many tokens. Only this moves the cache's memory."""

    def begin(self, runs: Sequence[TokenRange]) -> None:
        """Say what the next pass's tokens are."""

    def place_static(self, positions: Sequence[int], width: int) -> Hashable:
        """The next pass has one token for each of the first `width` slots. Those past `positions` are only padding.

        Passes for which this returns the same have the same shapes, and read the same memory.
        """

    def begin_static(self) -> None:
        """Start that pass. From here on it does nothing on the host that a CUDA graph would have to repeat."""

    def trial(self) -> AbstractContextManager[None]:
        """Static passes inside give their usual results, and the same pass must still follow them."""

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Keep this pass's keys and values, and attend to all of the layer's. Each is [tokens, heads, head_dim]."""

    def keys_of(self, layer: nn.Module, parts: Sequence[tuple[int, range]]) -> tuple[Tensor, Tensor]:
        """After `attend`: the layer's keys and values, end to end, at those positions of the pass's numbered runs.

        Each is a run of several tokens, and the positions may be any up to its end.
        """
