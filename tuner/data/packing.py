"""Sequences into packs, by best fit, longest first."""

from array import array
from bisect import bisect_left, insort

import numpy as np

from tuner.config.schema import Config

_DEFAULT_PACK_LENGTH = 4096


def pack_length(cfg: Config, max_length: int) -> int:
    """How long the packs are, where a sequence may have `max_length` tokens. Without packing, that same length."""
    if cfg.tokenizer.max_seq_len is None and any(section.packed for section in cfg.dataset):
        return min(max_length, _DEFAULT_PACK_LENGTH)
    return max_length


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The pack of each sequence; a longer one has its own. Packs are numbered in the order of their first sequences."""
    order = np.argsort(-lengths, kind="stable")
    chosen = array("q")
    with_room: dict[int, list[int]] = {}  # open packs, by the room that is left in them
    rooms: list[int] = []  # its keys, sorted
    count = 0
    for length in map(int, lengths[order]):
        fit = bisect_left(rooms, length)
        if fit == len(rooms):
            target, room = count, capacity
            count += 1
        else:
            room = rooms[fit]
            target = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[fit]
        chosen.append(target)
        if (left := room - length) > 0:
            if left not in with_room:
                insort(rooms, left)
            with_room.setdefault(left, []).append(target)
    packs = np.empty(len(lengths), np.int64)
    packs[order] = chosen
    _, firsts = np.unique(packs, return_index=True)
    return np.argsort(np.argsort(firsts))[packs]
