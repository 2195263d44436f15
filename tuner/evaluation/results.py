"""What `tune eval` writes into OUTPUT_DIR/eval, and what it prints."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.config.environment import Environment
from tuner.config.schema import Config
from tuner.core import atomic_files
from tuner.core.terminal import print_table, printable
from tuner.data.notes import counted
from tuner.errors import UserError
from tuner.evaluation.scorers import summarise
from tuner.inference.chat import json_line
from tuner.run.output.run_folder import RunFolder
from tuner.run.publish.eval_scores import record_scores

log = logging.getLogger("tuner")

FORMAT = 1
_PARTIAL, _TRAINED = "partial", "trained"  # within eval/
_SCORES_SHOWN = 30
_MISTAKES_SHOWN = 3
_SHOWN_CHARACTERS = 160


class Scored(NamedTuple):
    model: str
    label: str
    predictions: list[dict[str, Any]]  # in file order


def check_place(cfg: Config, folder: RunFolder, models: Sequence[Path]) -> None:
    """Before any answer is generated."""
    if any(folder.root.resolve().is_relative_to(model.resolve()) for model in models):
        raise UserError(
            f"{cfg.describe('output_dir')}, which lies inside a model's folder, and that is never written to.\n"
            "Set output_dir to the run's folder, or to a new one."
        )
    with atomic_files.writing(folder.evaluation, UserError):
        folder.evaluation.mkdir(parents=True, exist_ok=True)
        if folder.scores.exists() and not _earlier(folder.scores):
            raise UserError(
                f"{folder.scores} is not one that this tune wrote. Move it away, or set another output_dir."
            )
        probe = atomic_files.partial_path(folder.scores)
        probe.touch()
        probe.unlink()


def write_results(
    folder: RunFolder,
    split: str,
    rows_hash: str,
    metric: str,
    results: Sequence[Scored],
    environment: Environment,
    *,
    partial: bool = False,
) -> dict:
    """They replace those of an earlier evaluation, and no other file.

    A partial evaluation is kept apart and is not published. It has only some of the rows, or it leaves out the final
    model that the whole one scored.
    """
    heading = {"format": FORMAT, "split": split, "rows_hash": rows_hash, "metric": metric}
    if not results[0].predictions:  # every row was trained
        return heading | {"models": [_summary(each) for each in results]}
    had_final = any(model["label"] == "final" for model in _earlier(folder.scores).get("models", []))
    partial = partial or (had_final and all(each.label != "final" for each in results))
    place = folder.evaluation / _PARTIAL if partial else folder.evaluation
    evaluation = _write(place / folder.scores.name, heading, results, environment)
    if partial:
        log.info("This evaluation is partial, so the run's summary and model cards keep the scores that they had.")
    else:
        record_scores(folder.root)
    for each in evaluation["models"]:
        if each["cut_off"]:
            cut = f"{each['label']}: {each['cut_off']:,} of {counted(each['rows'], 'answer')} reached max_new_tokens"
            log.info("%s", printable(f"{cut} or the model's length, and were cut off."))
    log.info(f"Every answer is in {place}, the wrong ones first.")
    return evaluation


def _concealed(entry: dict[str, Any], keys: Sequence[str], environment: Environment) -> dict[str, Any]:
    """Those keys hold paths, which may come from the environment."""
    return entry | {key: environment.conceal(entry[key]) for key in keys if isinstance(entry.get(key), str)}


def write_trained(
    folder: RunFolder, evaluation: dict[str, Any], results: Sequence[Scored], environment: Environment
) -> list[dict[str, Any]]:
    """The answers to rows that were trained lie apart, where nothing publishes them. Returns each model's scores."""
    place = folder.evaluation / _TRAINED
    heading = {key: evaluation[key] for key in ("format", "split", "metric")} | {"rows_hash": None}
    models = _write(place / folder.scores.name, heading, results, environment)["models"]
    log.info(f"The answers to the trained rows are in {place}.")
    return [
        {"rows": model["rows"]} | {name: each["value"] for name, each in model["scores"].items()} for model in models
    ]


def _write(
    scores_file: Path, heading: dict[str, Any], results: Sequence[Scored], environment: Environment
) -> dict[str, Any]:
    place = scores_file.parent
    replaced = {model.get("predictions") for model in _earlier(scores_file).get("models", [])}
    models: list[dict[str, Any]] = []
    with atomic_files.writing(place):
        place.mkdir(exist_ok=True)
        for result in results:
            stem = re.sub(r"[^\w.-]+", "_", result.label)[:100]
            taken = {path.name for path in place.iterdir()} - replaced | {m["predictions"] for m in models}
            names = [f"{stem}.jsonl", *(f"{stem}-{number}.jsonl" for number in range(2, len(taken) + 2))]
            name = next(name for name in names if name not in taken)
            wrong_first = sorted(result.predictions, key=lambda each: each["correct"])
            lines = (json_line(_concealed(each, ("row", "unanswered"), environment)) + "\n" for each in wrong_first)
            atomic_files.replace_file(place / name, "".join(lines).encode())
            models.append(_summary(result) | {"predictions": name})
        evaluation = heading | {"models": models}
        stored = [each if each["label"] == "base" else _concealed(each, ("model",), environment) for each in models]
        atomic_files.replace_file(scores_file, atomic_files.json_bytes(evaluation | {"models": stored}))
        for path in place.glob("*.jsonl"):
            if path.name in replaced - {model["predictions"] for model in models}:
                path.unlink()
    return evaluation


def _summary(result: Scored) -> dict[str, Any]:
    model, label, predictions = result
    return {
        "model": model,
        "label": label,
        "rows": len(predictions),
        "cut_off": sum(each["cut_off"] for each in predictions),
        "unanswered": sum("unanswered" in each for each in predictions),
        "scores": summarise([each["scores"] for each in predictions]),
    }


def as_json(*evaluations: dict[str, Any]) -> str:
    return json_line(
        [
            {key: model[key] for key in ("model", "label", "rows", "cut_off", "unanswered")}
            | {name: score["value"] for name, score in model["scores"].items()}
            | {"metric": evaluation["metric"]}
            | {"intervals": {name: [score["low"], score["high"]] for name, score in model["scores"].items()}}
            | ({"trained": model["trained"]} if "trained" in model else {})
            for evaluation in evaluations
            for model in evaluation["models"]
        ]
    )


def print_results(evaluation: dict[str, Any], results: Sequence[Scored]) -> None:
    models, metric = evaluation["models"], evaluation["metric"]
    if "trained" in models[0]:
        values = ", ".join(f"{each['label']} {each['trained'].get(metric, math.nan):.4g}" for each in models)
        rows_trained = counted(models[0]["trained"]["rows"], "trained row")
        print(printable(f"{metric} on {rows_trained}, which says nothing of new ones: {values}\n"))
    if not models[0]["rows"]:
        print("No row was held out from training, so there are no other scores.")
        return
    names = list(dict.fromkeys([metric, *(name for model in models for name in model["scores"])]))
    headings, table = ["score (95% interval)", "rows", *(model["label"] for model in models)], []
    for name in names[:_SCORES_SHOWN]:
        scores = [model["scores"].get(name) for model in models]
        shares = all(0 <= score["low"] <= score["high"] <= 1 for score in scores if score)
        form = "{value:.1%} ({low:.0%} to {high:.0%})" if shares else "{value:.4g} ({low:.4g} to {high:.4g})"
        rows = max((score["rows"] for score in scores if score), default=0)
        table.append([_shown(name), f"{rows:,}", *(form.format(**score) if score else "" for score in scores)])
    print_table(headings, table, numbers=range(1, len(headings)))
    if len(names) > _SCORES_SHOWN:
        print(f"--json has {len(names) - _SCORES_SHOWN:,} more scores.")

    first, last = results[0], results[-1]
    if len(results) > 1:
        print()
    for other in results[1:]:
        pairs = [(a["correct"], b["correct"]) for a, b in zip(first.predictions, other.predictions, strict=True)]
        gained, lost = pairs.count((False, True)), pairs.count((True, False))
        print(printable(f"Against {first.label}, {other.label} gains {counted(gained, 'row')} and loses {lost:,}."))
    for mistake in [each for each in last.predictions if not each["correct"]][:_MISTAKES_SHOWN]:
        print(printable(f"\n{last.label} is wrong on {mistake['row']}"))
        texts = {
            "asked": mistake["prompt"][-1]["content"],
            "expected": mistake["expected"],
            "answer": mistake["answer"],
        }
        for title, text in texts.items():
            print(f"  {title:<9} {_shown(text)}")


def _shown(text: str) -> str:
    line = printable(text.replace("\n", "\\n"))
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]}..."


def _earlier(scores_file: Path) -> dict[str, Any]:
    earlier = atomic_files.read_json(scores_file)
    return earlier if earlier.get("format") == FORMAT and "rows_hash" in earlier else {}
