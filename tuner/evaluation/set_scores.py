"""What a model's predictions come to as a set: its scores, and how they differ from another model's."""

from collections.abc import Mapping, Sequence
from typing import Any

from tuner.evaluation.classification import are_classes, class_scores, macro_f1_difference
from tuner.evaluation.confidence import summarise
from tuner.evaluation.extraction import field_scores
from tuner.evaluation.significance import Difference, paired_difference
from tuner.run.publish.score_terms import MACRO_F1

Predictions = Sequence[Mapping[str, Any]]  # as the lines of eval/final.jsonl


def score_set(predictions: Predictions, metric: str) -> dict[str, Any]:
    """`scores`, and `by_class` or `by_field` where the expected answers suit them."""
    scores = summarise([each["scores"] for each in predictions])
    found: dict[str, Any] = {"scores": scores}
    expected, answers = _texts(predictions)
    is_asked_for = metric == MACRO_F1 and metric not in scores and bool(predictions)
    if is_asked_for or (are_classes(expected) and not scores.keys() & {"json_match", "tool_name"}):
        found["by_class"] = class_scores(expected, answers)
        scores.setdefault(MACRO_F1, found["by_class"][MACRO_F1])  # the user's function may have taken the name
    if fields := field_scores(*_texts([each for each in predictions if "json_match" in each["scores"]])):
        found["by_field"] = fields
    return found


def differences(first: Predictions, second: Predictions, names: Sequence[str]) -> dict[str, Difference]:
    """How `second` differs from `first` in those scores. Both have the same rows in the same order."""
    values: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for one, other in zip(first, second, strict=True):
        for name in one["scores"].keys() & other["scores"].keys() & values.keys():
            values[name].append((one["scores"][name], other["scores"][name]))
    found = {name: paired_difference(*zip(*pairs, strict=True)) for name, pairs in values.items() if pairs}
    (expected, before), (also_expected, after) = _texts(first), _texts(second)
    if MACRO_F1 in values and MACRO_F1 not in found and expected == also_expected:
        found[MACRO_F1] = macro_f1_difference(expected, before, after)
    return found


def _texts(predictions: Predictions) -> tuple[list[str], list[str]]:
    return [each["expected"].strip() for each in predictions], [each["answer"].strip() for each in predictions]
