"""How much better each completion is than the others of its prompt."""

from collections.abc import Sequence

import numpy as np

_LEAST_DEVIATION = 1e-4  # added before dividing


def by_group(rewards: Sequence[float | None], group_size: int) -> np.ma.MaskedArray:
    """[prompts, group size], masked where a completion has no reward."""
    return np.ma.masked_invalid(np.array(rewards, float).reshape(-1, group_size))


def has_signal(rewards: np.ma.MaskedArray) -> np.ndarray:
    """For each group, whether its rewards differ."""
    return np.ma.filled(rewards.max(1) > rewards.min(1), False)


def advantages_of(rewards: np.ma.MaskedArray, scale: bool | str) -> np.ndarray:
    """One for each completion, flat. It is exactly 0 in a group without signal, and without a reward."""
    centred = rewards - rewards.mean(1, keepdims=True)
    if scale in (True, "group"):
        centred /= rewards.std(1, ddof=1, keepdims=True) + _LEAST_DEVIATION
    elif scale == "batch":
        centred /= deviation(rewards) + _LEAST_DEVIATION
    return np.where(has_signal(rewards)[:, None], np.ma.filled(centred, 0.0), 0.0).ravel()


def deviation(rewards: np.ma.MaskedArray) -> float:
    """The sample standard deviation of all the rewards."""
    return float(rewards.std(ddof=1)) if rewards.count() > 1 else 0.0
