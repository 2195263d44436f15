"""Whether two models differ by more than chance, from their answers to the same rows. Every test is two-sided."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from tuner.evaluation.confidence import is_binary

Difference = dict[str, Any]  # difference, gained, lost, p_value and could_be_chance
_LEVEL = 0.05
_PERMUTATIONS = 2048  # with up to 11 rows that differ, that is all of them


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """How the mean of `second` differs from that of `first`. Scores of 0 or 1 get McNemar's exact test."""
    changes = np.subtract(second, first, dtype=float)
    gained, lost = int((changes > 0).sum()), int((changes < 0).sum())
    if is_binary([*first, *second]):
        p_value = stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1.0
    else:
        changed = changes[changes != 0]
        p_value = swap_test(changed, np.zeros_like(changed), lambda one, other: (one - other).sum(axis=-1))
    return described(changes.mean(), p_value) | {"gained": gained, "lost": lost}


def swap_test(
    first: np.ndarray, second: np.ndarray, difference: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> float:
    """How often `difference` is as large when the two models' results are swapped on rows chosen at random.

    `difference` takes two arrays of [..., rows], and gives [...].
    """
    if len(first) < 2:
        return 1.0
    result = stats.permutation_test(
        (first, second),
        # Rounded, since sums in another order differ in their last bits, and a tie must count.
        lambda one, other, axis: np.abs(difference(one, other)).round(10),
        permutation_type="samples",
        alternative="greater",
        vectorized=True,
        n_resamples=_PERMUTATIONS,
        batch=64,
        rng=0,
    )
    return float(result.pvalue)


def described(difference: float, p_value: float) -> Difference:
    return {"difference": float(difference), "p_value": float(p_value), "could_be_chance": bool(p_value >= _LEVEL)}
