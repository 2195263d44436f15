"""A few held-out rows, each with the answer of every model that was asked it."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tuner.evaluation.report.run_record import RunRecord, noting, read_predictions
from tuner.evaluation.thumbnails import SHOWN_IN_A_ROW, digests_in

_SHOWN, _OF_THEM_RIGHT = 8, 3


def choose_samples(runs: Sequence[RunRecord], thumbnails: Collection[str]) -> list[dict[str, Any]]:
    """Of runs that were scored on the same rows: those that most finetuned models got wrong, then some right ones.

    Among equals, rows come first whose images are among the `thumbnails`.
    """
    rows: dict[str, dict[str, Any]] = {}
    for run in runs:
        assert run.evaluation
        for model in run.evaluation["models"]:
            with noting(run, Path(model["predictions"])):
                _add_answers(rows, run, model)

    def mistakes(row: dict[str, Any]) -> int:
        tuned = [answer for answer in row["answers"] if answer["label"] != "base"]
        return sum(not answer["correct"] for answer in tuned or row["answers"])

    def lacks_thumbnails(row: dict[str, Any]) -> bool:
        return any(digest not in thumbnails for digest in row.get("images", ()))

    ordered = sorted(rows.values(), key=lacks_thumbnails)
    wrong = sorted(filter(mistakes, ordered), key=mistakes, reverse=True)
    right = [row for row in ordered if not mistakes(row)]
    wrong = wrong[: _SHOWN - min(len(right), _OF_THEM_RIGHT)]
    return (wrong + right)[:_SHOWN]


def _add_answers(rows: dict[str, dict[str, Any]], run: RunRecord, model: dict[str, Any]) -> None:
    seen = set()
    for line in read_predictions(run, model):
        prompt = [{"role": str(turn["role"]), "content": _content(turn)} for turn in line["prompt"]]
        images = digests_in(line["prompt"])
        # By content, since the same rows may lie in files of different names, and runs may differ in system prompt.
        key = json.dumps([[turn for turn in prompt if turn["role"] != "system"], images, line["expected"]])
        answer = {"run": run.name, "label": model["label"], "model": model["model"]}
        answer |= {"answer": str(line["answer"]), "correct": bool(line["correct"])}
        if key not in seen:
            seen.add(key)
            row = {"row": str(line["row"]), "prompt": prompt, "expected": str(line["expected"]), "answers": []}
            if images:
                row["images"] = images[:SHOWN_IN_A_ROW]
            rows.setdefault(key, row)["answers"].append(answer)


def _content(turn: dict[str, Any]) -> str:
    calls = json.dumps(turn["tool_calls"], ensure_ascii=False) if turn.get("tool_calls") else ""
    return "\n".join(filter(None, [str(turn.get("content") or ""), calls]))
