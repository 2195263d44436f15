"""Whether the models that were scored on one set of rows differ by more than chance."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tuner.evaluation.report.run_record import DAMAGE, RunRecord, read_predictions
from tuner.evaluation.set_scores import differences
from tuner.run.publish.score_terms import MACRO_F1

_Rows = list[tuple[str, dict[str, Any]]]  # each prediction with its prompt, in an order that runs share


def compare_models(runs: Sequence[RunRecord]) -> list[dict[str, Any]]:
    """The first run's model against its base, and every other finetuned model against the first run's.

    The reference is never the model that scored highest here, since choosing it so would flatter its lead.
    """
    tuned = [(run, model) for run in runs for model in _models(run) if model["label"] != "base"]
    if not tuned:
        return []
    first = [each for each in tuned if each[0] is tuned[0][0]][-1]  # best/, where that was scored after final/
    pairs = [((first[0], model), first) for model in _models(first[0]) if model["label"] == "base"]
    pairs += [(first, other) for other in tuned if other is not first]
    assert first[0].evaluation
    names = [first[0].evaluation["metric"], *([MACRO_F1] if MACRO_F1 in first[1]["scores"] else [])]
    found = []
    for against, judged in pairs:
        with suppress(OSError, *DAMAGE):  # the sample answers note it
            before, after = _in_order(*against), _in_order(*judged)
            if [prompt for prompt, _ in before] == [prompt for prompt, _ in after]:
                scores = differences([row for _, row in before], [row for _, row in after], names)
                found.append(_named(*judged) | {"against": _named(*against), "scores": scores})
    return [each for each in found if each["scores"]]


def _models(run: RunRecord) -> list[dict[str, Any]]:
    return run.evaluation["models"] if run.evaluation else []


def _named(run: RunRecord, model: dict[str, Any]) -> dict[str, Any]:
    return {"run": run.name, "label": model["label"], "model": model["model"]}


def _in_order(run: RunRecord, model: dict[str, Any]) -> _Rows:
    """By content, since the files have the wrong answers first, and runs may differ in system prompt."""
    rows = [
        (json.dumps([turn for turn in line["prompt"] if turn["role"] != "system"], sort_keys=True), line)
        for line in read_predictions(run, model)
    ]
    return sorted(rows, key=lambda row: (row[0], row[1]["expected"], row[1]["row"]))
