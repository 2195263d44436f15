"""A step's rows into shares of even token count. The sum of their gradients is the same however they are dealt."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence

from tuner.core.prefixes import Stretch

_MOST_KEYS = 8  # times the limit on tokens: attention gathers a prefix's keys for each row that shares it


def deal(lengths: Sequence[int], hands: int, most_rows: int | None = None) -> list[list[int]]:
    """Indices into `lengths` for each hand: the longest row goes to the lightest hand that has room."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    lightest = [(0, hand) for hand in range(hands)]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        load, hand = heapq.heappop(lightest)
        dealt[hand].append(row)
        if len(dealt[hand]) != most_rows:
            heapq.heappush(lightest, (load + lengths[row], hand))
    return [sorted(rows) for rows in dealt]


def micro_batches(lengths: Sequence[int], most_tokens: int, most_rows: int | None, fewest: int = 1) -> list[list[int]]:
    """As few even micro-batches as the limits allow, and `fewest` if there are the rows. A longer row goes alone."""
    if not lengths:
        return []
    tokens = sum(min(length, most_tokens) for length in lengths)
    count = max(fewest, math.ceil(tokens / most_tokens), math.ceil(len(lengths) / (most_rows or len(lengths))))
    while True:
        dealt = deal(lengths, min(count, len(lengths)), most_rows)
        if all(len(rows) == 1 or sum(lengths[row] for row in rows) <= most_tokens for rows in dealt):
            return dealt
        count += 1 + count // 16


def sharing_micro_batches(
    rows: Sequence[Sequence[Stretch]], most_tokens: int, most_rows: int | None, fewest: int = 1
) -> list[list[int]]:
    """Likewise, but counting once what rows share. They are cut into runs, so those that share most must be near."""

    def cut(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        reached: dict[int, int] = {}
        tokens = keys = 0
        for index, row in enumerate(rows):
            length = sum(stop - start for _, start, stop in row)
            tokens, keys = tokens + _reach(reached, row), keys + length
            if not groups or tokens > limit or keys > _MOST_KEYS * most_tokens or len(groups[-1]) == most_rows:
                groups.append([])
                reached = {}
                tokens, keys = _reach(reached, row), length
            groups[-1].append(index)
        return groups

    count = max(len(cut(most_tokens)), min(fewest, len(rows)))
    groups = cut(bisect_left(range(most_tokens), True, key=lambda limit: len(cut(limit)) <= count))
    while len(groups) < count:
        index = max(range(len(groups)), key=lambda index: len(groups[index]))
        group = groups[index]
        groups[index : index + 1] = group[: len(group) // 2], group[len(group) // 2 :]
    return groups


def pipeline_order(lengths: Sequence[int]) -> list[int]:
    """Rising, then falling. A pipeline fills and drains on the shortest, and a stage waits least among like lengths."""
    rising = sorted(range(len(lengths)), key=lengths.__getitem__)
    return rising[::2] + rising[1::2][::-1]


def _reach(reached: dict[int, int], row: Sequence[Stretch]) -> int:
    """Note how far into each owner a row reaches, and return how many tokens are new."""
    new = 0
    for owner, start, stop in row:
        so_far = reached.get(owner, start)
        reached[owner] = max(so_far, stop)
        new += reached[owner] - so_far
    return new
