"""Scores for each field of answers in JSON. A field is filled unless it is null or absent."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tuner.evaluation.answer_parser import NOT_JSON, fields_of, json_within, parse_json, same_json
from tuner.evaluation.classification import are_classes, class_scores
from tuner.evaluation.confidence import f1_score, share

MOST_FIELDS = 100


def field_scores(expected: Sequence[str], answers: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For the fields that the most rows expect. Those whose values are a few classes get `by_class` too."""
    rows = [
        (dict(fields_of(parse_json(wanted))), dict(fields_of(json_within(given))))
        for wanted, given in zip(expected, answers, strict=True)
    ]
    counts = Counter(name for wanted, _ in rows for name in wanted)
    # One that nobody filled has no scores. The null of `{"address": null}` would show as 0% beside address.city.
    filled = {name for row in rows for fields in row for name, value in fields.items() if value is not None}
    names = [name for name, _ in counts.most_common() if name in filled]
    return {name: _scores_of(name, rows) for name in names[:MOST_FIELDS]}


def _scores_of(name: str, rows: Sequence[tuple[dict[str, Any], dict[str, Any]]]) -> dict[str, Any]:
    pairs = [(wanted.get(name), given.get(name)) for wanted, given in rows]
    pairs = [pair for pair in pairs if pair != (None, None)]
    hits = sum(same_json(*pair) for pair in pairs)
    to_fill, filled = (sum(pair[side] is not None for pair in pairs) for side in (0, 1))
    scores = {
        "rows": to_fill,
        "precision": share(hits, filled),
        "recall": share(hits, to_fill),
        "f1": f1_score(hits, to_fill - hits, filled - hits, len(pairs)),
    }
    asked = [(wanted[name], given) for wanted, given in rows if name in wanted]
    classes = [_class_name(value) for value, _ in asked]
    if are_classes(classes) and not any(isinstance(value, list | dict) for value, _ in asked):
        answers = [_class_name(given[name]) if name in given else None for _, given in asked]
        scores["by_class"] = class_scores(classes, answers)
    return scores


def _class_name(value: Any) -> str:
    """The same for 1 and 1.0, and another for the text "1"."""
    if isinstance(value, str) and parse_json(value) is NOT_JSON:
        return value
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)
