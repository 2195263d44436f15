"""Scores for answers that are one of a few classes. The classes are those that some row expects.

An answer that is no class is a miss for the expected class, and counts against the precision of none. scikit-learn does
the same when it is given the classes as `labels`.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.evaluation.confidence import Score, f1_score, share, wilson_interval
from tuner.evaluation.significance import Difference, described, paired_difference, swap_test
from tuner.run.publish.score_terms import MACRO_F1, MOST_CLASSES

_MOST_NUMBERS = 20  # more than this are the results of sums, and not ratings
_LONGEST_NAME = 100


def are_classes(expected: Sequence[str]) -> bool:
    """Whether these are a few short answers, which come twice or more on average."""
    names = set(expected)
    most = _MOST_NUMBERS if all(name.lstrip("-").replace(".", "", 1).isdecimal() for name in names) else MOST_CLASSES
    return 2 <= len(names) <= min(most, len(expected) / 2) and max(map(len, names)) <= _LONGEST_NAME


def class_scores(expected: Sequence[str], answers: Sequence[str | None]) -> dict[str, Any]:
    """The most frequent class comes first. `confusion` is [expected, answered], with a last column for no class."""
    names = _names(expected)
    wanted, given = _numbered(expected, names), _numbered(answers, names)
    confusion = _confusion(wanted, given, len(names))
    classes = [
        {
            "name": name,
            "rows": rows,
            "precision": share(hits, answered),
            "recall": share(hits, rows),
            "f1": f1_score(hits, rows - hits, answered - hits, rows + answered - hits),
        }
        for name, hits, rows, answered in zip(names, *(each.tolist() for each in _margins(confusion)), strict=True)
    ]
    always_first = _confusion(wanted, np.zeros_like(wanted), len(names))
    majority = {
        "name": names[0],
        "accuracy": share(classes[0]["rows"], len(wanted)),
        MACRO_F1: _macro_f1_score(always_first),
        "versus": paired_difference((wanted == 0).tolist(), (wanted == given).tolist()),
    }
    return {
        MACRO_F1: _macro_f1_score(confusion),
        "classes": classes,
        "confusion": confusion.tolist(),
        "majority": majority,
    }


def macro_f1_difference(expected: Sequence[str], first: Sequence[str], second: Sequence[str]) -> Difference:
    names = _names(expected)
    count = len(names)
    wanted, one, other = (_numbered(each, names) for each in (expected, first, second))
    differ = one != other
    agreed_hits, _, agreed_answers = _margins(_confusion(wanted[~differ], one[~differ], count))
    rows = np.bincount(wanted, minlength=count)

    def macro_f1(given: np.ndarray) -> np.ndarray:
        """With these answers, [..., rows that differ], in the rows that differ."""
        hits = agreed_hits + _counts(np.where(given == wanted[differ], given, count), count)
        return _macro_f1(hits, rows, agreed_answers + _counts(given, count))

    def difference(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return macro_f1(after.astype(int)) - macro_f1(before.astype(int))

    return described(float(difference(one[differ], other[differ])), swap_test(one[differ], other[differ], difference))


def _names(expected: Sequence[str]) -> list[str]:
    counts = Counter(expected)
    return sorted(counts, key=lambda name: (-counts[name], name))


def _numbered(answers: Sequence[str | None], names: Sequence[str]) -> np.ndarray:
    """No class has the number after the last class's."""
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    return np.array([numbers.get(answer, len(names)) for answer in answers], int)


def _confusion(wanted: np.ndarray, given: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(wanted * (count + 1) + given, minlength=count * (count + 1)).reshape(count, count + 1)


def _counts(numbers: np.ndarray, count: int) -> np.ndarray:
    """How often each class comes along the last axis."""
    return np.apply_along_axis(np.bincount, -1, numbers, minlength=count + 1)[..., :count]


def _margins(confusion: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each class: the right answers, the rows that expect it, and the answers that name it."""
    return confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)[:-1]


def _macro_f1(hits: np.ndarray, rows: np.ndarray, answered: np.ndarray) -> np.ndarray:
    return (2 * hits / (rows + answered)).mean(axis=-1)


def _macro_f1_score(confusion: np.ndarray) -> Score:
    """Wilson's interval, at the lower of two effective numbers of rows.

    Classes weigh the same, so a rare one lowers Kish's number. The other is that of a share with this score's variance.
    """
    hits, rows, answered = _margins(confusion)
    value = float(_macro_f1(hits, rows, answered))
    effective = float(len(rows) ** 2 / (1 / rows).sum())
    if 0 < value < 1 and (variance := _macro_f1_variance(confusion)) > 0:
        effective = min(effective, value * (1 - value) / variance)
    low, high = wilson_interval(value, effective)
    return {"value": value, "low": low, "high": high, "rows": int(rows.sum())}


def _macro_f1_variance(confusion: np.ndarray) -> float:
    """By the delta method, from how far one more row in each cell would move the score."""
    hits, rows, answered = _margins(confusion)
    sizes = rows + answered
    cost = 2 * hits / sizes**2  # to a class's F1, of a row that expects it or of an answer that names it
    moves = 2 * np.eye(*confusion.shape) / sizes[:, None] - cost[:, None] - np.append(cost, 0)
    return float((confusion * (moves / len(rows)) ** 2).sum())
