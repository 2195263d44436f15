"""A step's rows into shares of even token count. The sum of their gradients is the same however they are dealt."""

import heapq
import math
from bisect import bisect_left, bisect_right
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
    return _even_micro_batches(lengths, 1, most_tokens, most_rows, fewest)


def micro_batches_by_rank(
    lengths: Sequence[int], ranks: int, most_tokens: int, most_rows: int | None, fewest: int = 1
) -> list[list[list[int]]]:
    """Each rank's micro-batches, in the order in which they run.

    Ranks run a round of micro-batches together, and FSDP makes them wait for the round's fullest. So the rows are dealt
    into all the ranks' micro-batches at once, and those of like size make a round.
    """

    def load(group: list[int]) -> int:
        return sum(lengths[row] for row in group)

    def in_rounds(rows: Sequence[int], fewest: int) -> list[list[int]]:
        groups = _even_micro_batches([lengths[row] for row in rows], ranks, most_tokens, most_rows, fewest)
        return sorted(([rows[index] for index in group] for group in groups), key=load, reverse=True)

    groups = in_rounds(range(len(lengths)), fewest)
    if len(groups) > ranks:
        # The first round waits for the longest row anyway, so its other micro-batches may as well be that full.
        capacity = min(load(groups[0]), most_tokens)
        first, left = _topped_up(groups[:ranks], groups[ranks:], lengths, capacity, most_rows)
        uneven = first + in_rounds(left, max(1, fewest - 1))
        if len(uneven) >= min(len(groups), fewest * ranks):
            groups = min(groups, uneven, key=lambda each: sum(map(load, each[::ranks])))

    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for start in range(0, len(groups), ranks):  # the fullest goes to the rank that has least so far
        for rank, group in zip(sorted(range(ranks), key=totals.__getitem__), groups[start : start + ranks]):  # noqa: B905
            shares[rank].append(sorted(group))
            totals[rank] += load(group)
    return shares


def _even_micro_batches(
    lengths: Sequence[int], ranks: int, most_tokens: int, most_rows: int | None, fewest: int
) -> list[list[int]]:
    """The same number for each rank, as far as the rows go."""
    if not lengths:
        return []
    tokens = sum(min(length, most_tokens) for length in lengths)
    needed = max(tokens / most_tokens, len(lengths) / (most_rows or len(lengths)))
    rounds = max(fewest, math.ceil(needed / ranks))
    while True:
        dealt = deal(lengths, min(rounds * ranks, len(lengths)), most_rows)
        if all(len(rows) == 1 or sum(lengths[row] for row in rows) <= most_tokens for rows in dealt):
            return dealt
        rounds += 1 + rounds // 16


def _topped_up(
    groups: list[list[int]], others: list[list[int]], lengths: Sequence[int], capacity: int, most_rows: int | None
) -> tuple[list[list[int]], list[int]]:
    """`groups` with the longest rows of `others` that fit within `capacity`, and the rows that are left."""
    left = sorted((row for group in others for row in group), key=lengths.__getitem__)
    filled = [list(group) for group in groups]
    for group in filled:
        room = capacity - sum(lengths[row] for row in group)
        while len(group) != most_rows and (fitting := bisect_right(left, room, key=lengths.__getitem__)):
            group.append(left.pop(fitting - 1))
            room -= lengths[group[-1]]
    return filled, left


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
