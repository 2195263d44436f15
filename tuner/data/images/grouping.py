"""Brings rows about one image together, in an epoch's order and in packs, so that its tokens are computed once.

`images` has a number for each row, which is equal for rows that begin with the same image, and 0 for rows with none.
"""

from collections.abc import Callable

import numpy as np


def runs_of(images: np.ndarray, most: int) -> np.ndarray:
    """A number from 0 for each row, which up to `most` rows with the same image share."""
    run = np.where(images > 0, _occurrences(images) // most, np.arange(len(images)))
    return _numbered(images, run)


def together(order: np.ndarray, images: np.ndarray, most: int, permutation: Callable[[int], np.ndarray]) -> np.ndarray:
    """The rows of a shuffled `order`, in runs that are shuffled again. `images` is indexed by the rows' ids."""
    own = images[order]
    # A row that a weight repeats is not put beside itself.
    runs = runs_of(np.where(own > 0, _numbered(own, _occurrences(order)) + 1, 0), most)
    return order[np.argsort(permutation(int(runs.max()) + 1)[runs], kind="stable")]


def packing_units(images: np.ndarray, lengths: np.ndarray, most: int, capacity: int) -> np.ndarray:
    """Like `runs_of`, but the sequences of a run that no pack could hold stay apart."""
    runs = runs_of(images, most)
    fits = np.bincount(runs, lengths)[runs] <= capacity
    units = _numbered(runs, np.where(fits, 0, np.arange(len(runs))))
    _, firsts = np.unique(units, return_index=True)
    return np.argsort(np.argsort(firsts))[units]  # in the order of their first sequences


def _occurrences(values: np.ndarray) -> np.ndarray:
    """How many equal values come before each."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts


def _numbered(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distinct pairs, numbered from 0."""
    return np.unique(first.astype(np.int64) * (int(second.max()) + 1) + second, return_inverse=True)[1]
