"""A comparison as one HTML page, which has no script and loads nothing."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from tqdm import tqdm

from tuner.core import atomic_files
from tuner.errors import UserError
from tuner.evaluation.report.charts import chart, look_of
from tuner.run.publish.score_terms import confusions, majority_scores, verdict

_OURS = b'<meta name="generator" content="tune report">'
_REWARDS = {"reward": "Reward", "val_reward": "Validation reward"}
_FROM_ZERO = {
    "completion_length": "Tokens in a completion",
    "cut_off_share": "Share of completions cut off",
    "no_signal_share": "Share of groups with no signal (equal rewards)",
    "reward_std": "Standard deviation of the rewards",
    "entropy": "Entropy of a token, in nats",
    "kl": "KL divergence from the starting model",
    "tool_calls": "Tool calls in an episode",
    "tool_error_share": "Share of tool calls that failed",
    "lr": "Learning rate",
    "tokens_per_second_per_gpu": "Tokens a second, per process",
    "mfu": "Model FLOPs utilisation",
    "peak_memory_gib": "Peak memory, GiB",
    "max_expert_load": "Load of the busiest expert (1 is an even share)",
    "min_expert_load": "Load of the least used expert",
    "aux_loss": "Experts' balancing loss",
}
_TITLES = {"loss": "Training loss", "val_loss": "Validation loss", "grad_norm": "Gradient norm", **_FROM_ZERO}
_LOSSES = {
    "initial_val_reward": "Validation reward, before",
    "val_reward": "Validation reward",
    "best_val_reward": "Best validation reward",
    "test_reward": "Test reward",
    "loss": "Training, latest",
    "initial_val_loss": "Validation, before",
    "val_loss": "Validation",
    "best_val_loss": "Best validation",
    "best_step": "Best step",
    "test_loss": "Test",
}


def write_page(page: Path, report: Mapping[str, Any]) -> None:
    """It replaces an earlier report, and no other file."""
    with atomic_files.writing(page, UserError):
        if page.exists() and not _is_a_report(page):
            raise UserError(f"{page} exists, and is not a page that tune wrote. Name another file with --output.")
        page.parent.mkdir(parents=True, exist_ok=True)
        atomic_files.replace_file(page, render(report))


def _is_a_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _OURS in file.read(256)


def render(report: Mapping[str, Any]) -> bytes:
    runs = report["runs"]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tuner.evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "setting": _setting, "duration": tqdm.format_interval}
    environment.filters |= {"verdict": verdict, "confusions": confusions, "by_name": _by_name}
    swept = {each["path"] for sweep in report["sweeps"] for each in sweep["runs"]}
    page = environment.get_template("page.html.jinja").render(
        report,
        title=_title(report, swept),
        thumbnails=report.get("thumbnails", {}),
        names_by_path={run["path"]: run["name"] for run in runs},
        # A ranking already says that a run has finished.
        carded=[run for run in runs if run["path"] not in swept or not _is_uneventful(run)],
        looks={run["name"]: look_of(index) for index, run in enumerate(runs)},
        unscored=[run["name"] for run in runs if _awaits_scores(run)],
        charts=list(_charts(runs)),
        losses=_titled([run["losses"] for run in runs], _LOSSES),
        row_sets=[each | _scores(runs, each["runs"], each["comparisons"]) for each in report["row_sets"]],
    )
    return page.encode(errors="backslashreplace")  # a file's name need not be Unicode


def _title(report: Mapping[str, Any], swept: set[str]) -> str:
    runs, sweeps = report["runs"], report["sweeps"]
    if len(sweeps) == 1 and all(run["path"] in swept for run in runs):
        return f"Sweep {Path(sweeps[0]['path']).resolve().name}"
    return runs[0]["name"] if len(runs) == 1 else f"{len(runs)} runs compared"


def _is_uneventful(run: Mapping[str, Any]) -> bool:
    return run["status"] == "finished" and not (run["skipped_steps"] or run["rows_skipped"] or run["problems"])


def _by_name(classes: Sequence[Mapping[str, Any]]) -> list[tuple[str, Mapping[str, Any]]]:
    return [(each["name"], each) for each in classes]


def _titled(by_run: Sequence[Mapping[str, Any]], titles: Mapping[str, str]) -> dict[str, str]:
    """What any run has: first what has a title, then what a recipe or an objective named."""
    present = [name for values in by_run for name, value in values.items() if value is not None]
    return {name: titles.get(name, name) for name in [*titles, *present] if name in present}


def _charts(runs: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    each_reward = {
        name: f"{title}: {name.removeprefix(f'{kind}/')}"
        for kind, title in _REWARDS.items()
        for run in runs
        for name in run["curves"]
        if name.startswith(f"{kind}/")
    }
    for name, title in _titled([run["curves"] for run in runs], _REWARDS | each_reward | _TITLES).items():
        curves = {index: run["curves"][name] for index, run in enumerate(runs) if name in run["curves"]}
        yield title, chart(curves, from_zero=name in _FROM_ZERO)


def _scores(runs: Sequence[Mapping[str, Any]], names: Sequence[str], comparisons: Sequence[Any]) -> dict[str, Any]:
    """The table of one set of rows. A base model that several runs share, with the same scores, is listed once."""
    evaluations = {run["name"]: run["evaluation"] for run in runs if run["name"] in names}
    models: dict[str, dict[str, Any]] = {}
    for name, evaluation in evaluations.items():
        for model in evaluation["models"]:
            identity = [model["model"], model["scores"] if model["label"] == "base" else name]
            models.setdefault(json.dumps(identity), model | {"run": name})
    first = evaluations[names[0]]
    present = [name for model in models.values() for name in model["scores"]]
    detailed = [model for model in models.values() if model.keys() & {"by_class", "by_field"}]
    majorities = [model["by_class"]["majority"] for model in detailed if "by_class" in model]
    return {
        "baselines": [
            {"label": None, "model": each["name"], "cut_off": 0, "scores": majority_scores(each)}
            for each in majorities[:1]
        ],
        "detailed": sorted(detailed, key=_is_tuned, reverse=True),
        "compared": list(dict.fromkeys(name for each in comparisons for name in each["scores"])),
        "split": first["split"],
        "metric": first["metric"],
        "columns": list(dict.fromkeys([first["metric"], *present])),
        "models": sorted(models.values(), key=_is_tuned),
        # Only these are drawn as bars and shown in percent: a user's own score may have any range.
        "shares": {name for name in present if all(_is_share(model["scores"].get(name)) for model in models.values())},
    }


def _awaits_scores(run: Mapping[str, Any]) -> bool:
    return run["status"] != "failed" and not any(map(_is_tuned, (run["evaluation"] or {}).get("models", [])))


def _is_tuned(model: Mapping[str, Any]) -> bool:
    return model["label"] != "base"


def _is_share(score: Mapping[str, Any] | None) -> bool:
    return score is None or score["value"] is None or 0 <= score["value"] <= 1


def _number(value: float | None, percent: bool = False) -> str:
    if value is None:
        return "\N{EN DASH}"
    if percent:
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 1000 or isinstance(value, int) else f"{value:#.4g}"


def _setting(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
