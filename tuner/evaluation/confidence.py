"""Scores with their 95% confidence intervals. None shrinks to a point at 0% or 100%, as a bootstrap's would."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

Score = dict[str, Any]  # value, low, high and rows
_Z = statistics.NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000


def summarise(rows: Sequence[Mapping[str, float]]) -> dict[str, Score]:
    """Each score's mean, over the rows that have it."""
    values: dict[str, list[float]] = {}
    for scores in rows:
        for name, value in scores.items():
            values.setdefault(name, []).append(value)
    return {name: _mean(each) for name, each in values.items()}


def share(hits: int, rows: int) -> Score:
    """A share of no rows is 0, as in scikit-learn, and may be anything."""
    value = hits / rows if rows else 0.0
    return _score(value, *wilson_interval(value, rows), rows)


def f1_score(hits: int, misses: int, false_alarms: int, rows: int) -> Score:
    """`rows` counts those with a hit or a mistake. A wrong value in a field is one row, but a miss and a false alarm.

    F1 rises with the share of hits among those rows, so that share's interval gives F1's.
    """
    weight = (misses + false_alarms) / (2 * (rows - hits)) if rows > hits else 0.5  # of a mistaken row, against a hit
    low, high = (bound / (bound + weight * (1 - bound)) for bound in wilson_interval(hits / max(rows, 1), rows))
    return _score(2 * hits / (2 * hits + misses + false_alarms) if hits else 0.0, low, high, rows)


def wilson_interval(value: float, rows: float) -> tuple[float, float]:
    """Wilson's interval for a share. Unlike SciPy's, it takes an effective number of rows, which need not be whole."""
    if not rows:
        return 0.0, 1.0
    centre, spread = value + _Z**2 / (2 * rows), _Z * (value * (1 - value) / rows + _Z**2 / (4 * rows**2)) ** 0.5
    low, high = (min(1.0, max(0.0, (centre + side * spread) / (1 + _Z**2 / rows))) for side in (-1, 1))
    return min(low, value), max(high, value)


def is_binary(values: Sequence[float]) -> bool:
    return set(values) <= {0.0, 1.0}


def _mean(values: Sequence[float]) -> Score:
    if is_binary(values):
        return share(int(sum(values)), len(values))
    mean = statistics.fmean(values)
    if len(values) == 1:
        return _score(mean, mean, mean, 1)
    options = {"n_resamples": _RESAMPLES, "batch": 100, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap([values], np.mean, **options).confidence_interval
    return _score(mean, low, high, len(values))


def _score(value: float, low: float, high: float, rows: int) -> Score:
    return {"value": float(value), "low": float(min(low, value)), "high": float(max(high, value)), "rows": int(rows)}
