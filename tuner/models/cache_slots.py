"""Which tokens each slot of a decode cache holds, and where a pass finds them. All of it is on the host."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tuner.core.decode_cache import Tier, TokenRange


class Contents(NamedTuple):
    """A slot holds the positions from `start` to `stop`, and its parent those just before."""

    parent: int | None = None
    start: int = 0
    stop: int = 0


class TierReaders(NamedTuple):
    """What the single tokens of a pass see of one tier. A token sees one of its slots at most."""

    tier: int
    rows: np.ndarray  # [tokens], that slot's number within the tier, or -1
    starts: np.ndarray  # [tokens], the positions that it holds
    stops: np.ndarray

    def seating(self, rows: range, fewest_seats: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens side by side for each slot in `rows`, [rows, seats], and each token's seat among all, [tokens].

        A token that sees none gets a spare seat, where its weights are zeros. The seats that remain repeat token 0.
        """
        seated: list[list[int]] = [[] for _ in rows]
        for token in np.flatnonzero(self.rows >= 0).tolist():
            seated[self.rows[token] - rows.start].append(token)
        for token in np.flatnonzero(self.rows < 0).tolist():
            min(seated, key=len).append(token)
        tokens = np.zeros((len(rows), max(fewest_seats, *map(len, seated))), np.int64)
        seats = np.empty(len(self.rows), np.int64)
        for row, own in enumerate(seated):
            tokens[row, : len(own)] = own
            seats[own] = row * tokens.shape[1] + np.arange(len(own))
        return tokens, seats


class SlotTable:
    def __init__(self, tiers: Sequence[Tier]) -> None:
        self.tiers = list(tiers)
        self.contents = [Contents()] * sum(tier.slots for tier in tiers)
        self._tier_and_row = [(number, row) for number, tier in enumerate(tiers) for row in range(tier.slots)]

    def fill(self, runs: Sequence[TokenRange]) -> None:
        for slot, _, stop in runs:
            self.contents[slot] = self.contents[slot]._replace(stop=max(stop, self.contents[slot].stop))

    def length(self, slot: int) -> int:
        return self.contents[slot].stop - self.contents[slot].start

    def history(self, run: TokenRange) -> list[TokenRange]:
        """All that a run attends to, oldest first."""
        *ancestors, own = reversed(list(self._lineage(run.slot)))
        return [*ancestors, own._replace(stop=run.stop)]

    def addresses(self, runs: Sequence[TokenRange]) -> np.ndarray:
        """For each token, [3, tokens]: the room before its slot, the room of its slot, and its place in that."""
        rooms_before = [0, *accumulate(tier.slots * tier.tokens for tier in self.tiers)]
        by_run, before = [], 0
        for slot, start, stop in runs:
            number, row = self._tier_and_row[slot]
            room = self.tiers[number].tokens
            by_run.append((rooms_before[number] + row * room, room, start - self.contents[slot].start - before))
            before += stop - start
        addresses = np.repeat(np.array(by_run).T, [run.stop - run.start for run in runs], axis=1)
        addresses[2] += np.arange(before)
        return addresses

    def readers(self, count: int, width: int) -> list[TierReaders]:
        """For a token in each of the first `count` slots, and for padding up to `width`, which sees one key."""
        table = np.zeros((len(self.tiers), 3, width), np.int64)
        table[:, 0] = -1
        table[0, 0], table[0, 2] = np.arange(width), 1
        for token in range(count):
            for slot, start, stop in self._lineage(token):
                number, row = self._tier_and_row[slot]
                table[number, :, token] = row, start, stop
        return [TierReaders(number, *each) for number, each in enumerate(table) if each[0].max() >= 0]

    def _lineage(self, slot: int | None) -> Iterator[TokenRange]:
        while slot is not None:
            parent, start, stop = self.contents[slot]
            yield TokenRange(slot, start, stop)
            slot = parent
