"""One run's folder, read into plain values. What is missing or damaged is noted, and the rest is kept."""

import json
import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tuner.config.writer import without_undeclared_text
from tuner.errors import UserError
from tuner.evaluation.report.rollouts import Rollout, read_rollouts
from tuner.run.output.run_folder import RunFolder
from tuner.run.publish.score_terms import MACRO_F1, PER_CLASS

DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, yaml.YAMLError)
_NOT_CURVES = {"step", "epoch", "tokens", "input_tokens", "step_time_s", "tflops_per_gpu"}


@dataclass
class RunRecord:
    name: str
    path: str
    status: str = "not started"
    message: str | None = None
    steps: int = 0
    total_steps: int | None = None
    skipped_steps: int = 0
    rows_skipped: int = 0
    problems: list[str] = field(default_factory=list)
    losses: dict[str, float | None] = field(default_factory=dict)
    evaluation: dict[str, Any] | None = None
    speed: dict[str, float | None] = field(default_factory=dict)
    peak_memory_gib: float | None = None
    hardware: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, dict[int, float]] = field(default_factory=dict)  # by metric, then by step
    rollouts: dict[str, list[Rollout]] = field(default_factory=dict)  # the `best` and the `worst`


def read_run(path: Path, name: str) -> RunRecord:
    folder, run = RunFolder(path), RunRecord(name, str(path))
    _require_run(folder)
    evaluation = None
    if folder.summary.exists() or folder.metrics.exists():
        run.status = "unknown"
        with noting(run, folder.summary):
            summary = _read_object(folder.summary)
            _take_summary(run, summary)
            evaluation = summary.get("evaluation")
        with noting(run, folder.metrics):
            _take_metrics(run, folder.metrics)
        with noting(run, folder.config):
            run.settings = _flattened(without_undeclared_text(dict(yaml.safe_load(folder.config.read_bytes()))))
            for place in ("output_dir", "sync_to"):
                run.settings.pop(place, None)
    if (rollouts := folder.logs / "rollouts.jsonl").exists():
        with noting(run, rollouts):
            run.rollouts = read_rollouts(rollouts, run.problems)
    if evaluation:
        with noting(run, folder.summary):
            run.evaluation = _checked(evaluation, only_base=False)
    if folder.scores.exists():
        with noting(run, folder.scores):
            # While a finished run is being made longer, final/ and its scores are still the earlier model's.
            outdated = run.status not in ("finished", "unknown") and folder.final.exists()
            run.evaluation = _checked(_read_object(folder.scores), only_base=outdated)
    return run


def read_predictions(run: RunRecord, model: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The answers of one of the models of the run's evaluation."""
    folder = RunFolder(Path(run.path)).evaluation
    path = folder / model["predictions"]
    if not path.resolve().is_relative_to(folder.resolve()):  # a run from someone else could name any file
        raise ValueError(path)
    return map(json.loads, path.read_bytes().splitlines())


@contextmanager
def noting(run: RunRecord, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        run.problems.append(f"{path.name} cannot be read: {error.strerror}.")
    except DAMAGE:
        run.problems.append(f"{path.name} is damaged.")


def _require_run(folder: RunFolder) -> None:
    def is_run(each: RunFolder) -> bool:
        return bool(each.read_record()) or each.metrics.is_file() or each.scores.is_file()

    root = folder.root
    if is_run(folder):
        return
    near = [path for path in [*root.parents[:2], *sorted(root.glob("*"))] if is_run(RunFolder(path))]
    raise UserError(
        f"{root} {'is not the folder of a run' if root.exists() else 'does not exist'}.\n"
        + (f"Runs near it: {', '.join(map(str, near[:3]))}." if near else "Give the output_dir of `tune run`.")
    )


def _read_object(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if content.get("format", 1) > 1:
        raise UserError(f"{path} has format {content['format']}, and this version of tune reads 1.\nUpgrade tune.")
    return content


def _take_summary(run: RunRecord, summary: dict[str, Any]) -> None:
    run.status, run.message = str(summary["status"]), summary.get("message") and str(summary["message"])
    run.steps, run.total_steps = int(summary["steps"]), int(summary["total_steps"])
    run.rows_skipped = int(summary.get("rows_skipped", 0))
    run.losses = {name: _number(value) for name, value in summary["scores"].items() if not name.startswith("eval_")}
    run.hardware = {name: str(value) for name, value in summary.get("hardware", {}).items()}
    run.inputs = _flattened(summary["inputs"])


def _take_metrics(run: RunRecord, path: Path) -> None:
    """The lines outrank the summary, which a launch that was killed wrote before its first step."""
    series: dict[str, dict[int, float]] = {}
    for name in ("val_loss", "val_reward"):
        if (initial := run.losses.get(f"initial_{name}")) is not None:
            series[name] = {0: initial}
    broken = []
    for number, text in enumerate(path.read_bytes().splitlines(), 1):
        try:
            line = json.loads(text)
            step = int(line["step"])
        except (ValueError, LookupError, TypeError, OverflowError):
            broken.append(number)
            continue
        run.steps, run.skipped_steps = max(run.steps, step), run.skipped_steps + bool(line.get("skipped"))
        for name, value in line.items():
            if (value := _number(value)) is not None:
                series.setdefault(name, {})[step] = value
    if broken:
        more = f" and {len(broken) - 1:,} more" if broken[1:] else ""
        run.problems.append(f"{path.name} is damaged at line {broken[0]}{more}.")

    def values(name: str) -> list[float]:
        return list(series.get(name, {}).values())

    run.losses |= {name: values(name)[-1] for name in ("loss", "val_loss") if series.get(name, {}).keys() - {0}}
    for name in ("val_loss", "val_reward"):
        if run.status != "finished" and series.get(name, {}).keys() == {0}:  # that is the starting model's
            run.losses.pop(name, None)
    # Medians, since the first step of each launch is slow.
    typical = ("tokens_per_second_per_gpu", "step_time_s", "tflops_per_gpu", "mfu")
    run.speed = {name: statistics.median(values(name)) if values(name) else None for name in typical}
    run.speed |= {"training_time_s": sum(values("step_time_s")), "tokens": sum(values("tokens"))}
    run.peak_memory_gib = max(values("peak_memory_gib"), default=None)
    run.curves = {name: points for name, points in series.items() if name not in _NOT_CURVES}


def _checked(evaluation: dict[str, Any], only_base: bool) -> dict[str, Any] | None:
    models = [
        {
            **{key: str(model[key]) for key in ("model", "label", "predictions")},
            "rows": int(model["rows"]),
            "cut_off": int(model.get("cut_off", 0)),
            "scores": {
                name: {key: _number(score[key]) for key in ("value", "low", "high", "rows")}
                for name, score in model["scores"].items()
            },
            **_checked_breakdown(model),
        }
        for model in evaluation["models"]
        if model["label"] == "base" or not only_base
    ]
    described = {key: str(evaluation[key]) for key in ("split", "rows_hash", "metric")}
    return described | {"models": models} if models else None


def _checked_breakdown(scores: dict[str, Any]) -> dict[str, Any]:
    """The `by_class` and `by_field` of a model or of a field, where it has them."""

    def bounded(score: dict[str, Any]) -> dict[str, Any]:
        return {key: float(score[key]) for key in ("value", "low", "high")} | {"rows": int(score["rows"])}

    def per_class(each: dict[str, Any]) -> dict[str, Any]:
        return {"rows": int(each["rows"])} | {name: bounded(each[name]) for name in PER_CLASS}

    found: dict[str, Any] = {}
    if by_field := scores.get("by_field"):
        found["by_field"] = {name: per_class(each) | _checked_breakdown(each) for name, each in by_field.items()}
    if by_class := scores.get("by_class"):
        majority, size = by_class["majority"], len(by_class["classes"])
        versus = {"difference": float, "p_value": float, "could_be_chance": bool, "gained": int, "lost": int}
        found["by_class"] = {
            MACRO_F1: bounded(by_class[MACRO_F1]),
            "classes": [{"name": str(each["name"])} | per_class(each) for each in by_class["classes"]],
            "confusion": [[abs(int(by_class["confusion"][i][j])) for j in range(size + 1)] for i in range(size)],
            "majority": {
                "name": str(majority["name"]),
                **{name: bounded(majority[name]) for name in ("accuracy", MACRO_F1)},
                "versus": {key: kind(majority["versus"][key]) for key, kind in versus.items()},
            },
        }
    return found


def _number(value: Any) -> float | None:
    return value if type(value) in (int, float) and math.isfinite(value) else None


def _flattened(value: Any, key: str = "") -> dict[str, Any]:
    """By dotted key, without what is unset. A list of one section is that section, as in a config."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = value[0] if len(value) == 1 else dict(enumerate(value))
    if not isinstance(value, dict):
        return {} if value is None else {key: json.loads(json.dumps(value, default=str), parse_constant=str)}
    parts = (_flattened(inner, f"{key}.{name}" if key else str(name)) for name, inner in value.items())
    return {name: leaf for part in parts for name, leaf in part.items()}
