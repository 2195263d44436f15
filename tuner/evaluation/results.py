"""What `tune eval` writes into OUTPUT_DIR/eval, and the same as JSON."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.config.environment import Environment
from tuner.config.schema import Config
from tuner.core import atomic_files
from tuner.core.terminal import printable
from tuner.data.images.image_file import ImageFile
from tuner.data.notes import counted
from tuner.errors import UserError
from tuner.evaluation.set_scores import differences, score_set
from tuner.evaluation.thumbnails import write_thumbnails
from tuner.inference.chat import json_line
from tuner.run.output.run_folder import RunFolder
from tuner.run.publish.eval_scores import record_scores

log = logging.getLogger("tuner")

FORMAT = 1
_PARTIAL, _TRAINED = "partial", "trained"  # within eval/
_DETAILS = ("by_class", "by_field", "versus", "trained")  # that only some models have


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
    images: Mapping[str, ImageFile] | None = None,
) -> dict:
    """They replace those of an earlier evaluation, and no other file.

    A partial evaluation is kept apart and is not published. It has only some of the rows, or it leaves out the final
    model that the whole one scored. `images` has the prompts' images, by their hashes.
    """
    heading = {"format": FORMAT, "split": split, "rows_hash": rows_hash, "metric": metric}
    if not results[0].predictions:  # every row was trained
        return heading | {"models": _summaries(results, metric)}
    had_final = any(model["label"] == "final" for model in _earlier(folder.scores).get("models", []))
    partial = partial or (had_final and all(each.label != "final" for each in results))
    place = folder.evaluation / _PARTIAL if partial else folder.evaluation
    evaluation = _write(place / folder.scores.name, heading, results, environment)
    if partial:
        log.info("This evaluation is partial, so the run's summary and model cards keep the scores that they had.")
    else:
        record_scores(folder.root)
        write_thumbnails(place, results[-1].predictions, images or {})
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
        for result, summary in zip(results, _summaries(results, heading["metric"]), strict=True):
            stem = re.sub(r"[^\w.-]+", "_", result.label)[:100]
            taken = {path.name for path in place.iterdir()} - replaced | {m["predictions"] for m in models}
            names = [f"{stem}.jsonl", *(f"{stem}-{number}.jsonl" for number in range(2, len(taken) + 2))]
            name = next(name for name in names if name not in taken)
            wrong_first = sorted(result.predictions, key=lambda each: each["correct"])
            lines = (json_line(_concealed(each, ("row", "unanswered"), environment)) + "\n" for each in wrong_first)
            atomic_files.replace_file(place / name, "".join(lines).encode())
            models.append(summary | {"predictions": name})
        evaluation = heading | {"models": models}
        stored = [each if each["label"] == "base" else _concealed(each, ("model",), environment) for each in models]
        atomic_files.replace_file(scores_file, atomic_files.json_bytes(evaluation | {"models": stored}))
        for path in place.glob("*.jsonl"):
            if path.name in replaced - {model["predictions"] for model in models}:
                path.unlink()
    return evaluation


def _summaries(results: Sequence[Scored], metric: str) -> list[dict[str, Any]]:
    """Each model after the first is compared with the first."""
    first, summaries = results[0], [_summary(each, metric) for each in results]
    for result, summary in zip(results[1:], summaries[1:], strict=True):
        compared = differences(first.predictions, result.predictions, list(summary["scores"]))
        summary["versus"] = {"label": first.label, "scores": compared}
    return summaries


def _summary(result: Scored, metric: str) -> dict[str, Any]:
    model, label, predictions = result
    return {
        "model": model,
        "label": label,
        "rows": len(predictions),
        "cut_off": sum(each["cut_off"] for each in predictions),
        "unanswered": sum("unanswered" in each for each in predictions),
        **score_set(predictions, metric),
    }


def as_json(*evaluations: dict[str, Any]) -> str:
    return json_line(
        [
            {key: model[key] for key in ("model", "label", "rows", "cut_off", "unanswered")}
            | {name: score["value"] for name, score in model["scores"].items()}
            | {"metric": evaluation["metric"]}
            | {"intervals": {name: [score["low"], score["high"]] for name, score in model["scores"].items()}}
            | {key: model[key] for key in _DETAILS if key in model}
            for evaluation in evaluations
            for model in evaluation["models"]
        ]
    )


def _earlier(scores_file: Path) -> dict[str, Any]:
    earlier = atomic_files.read_json(scores_file)
    return earlier if earlier.get("format") == FORMAT and "rows_hash" in earlier else {}
