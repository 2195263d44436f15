"""The terms in which `tune eval`, the report and the model card all speak of classes and of differences."""

from collections.abc import Mapping, Sequence
from typing import Any

MACRO_F1 = "macro_f1"
MOST_CLASSES = 200
PER_CLASS = ("precision", "recall", "f1")  # the scores of a class, or of a field


def verdict(difference: Mapping[str, Any]) -> str:
    """Continues "The difference ..."."""
    p_value = "p < 0.001" if difference["p_value"] < 0.001 else f"p = {difference['p_value']:.2g}"
    return f"{'could be chance' if difference['could_be_chance'] else 'is unlikely to be chance'} ({p_value})"


def majority_scores(majority: Mapping[str, Any]) -> dict[str, Any]:
    """What always answering the most frequent class scores, by the names of a model's scores."""
    return {"exact_match": majority["accuracy"], MACRO_F1: majority[MACRO_F1]}


def confusions(confusion: Sequence[Sequence[int]], names: Sequence[str]) -> list[tuple[str, str, int]]:
    """A confusion matrix's mistakes as (expected, answered, rows), the most frequent first."""
    mistakes = [
        (names[wanted], names[given] if given < len(names) else "no class", count)
        for wanted, counts in enumerate(confusion)
        for given, count in enumerate(counts)
        if count and given != wanted
    ]
    return sorted(mistakes, key=lambda mistake: -mistake[2])
