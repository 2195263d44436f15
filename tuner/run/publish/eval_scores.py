"""The scores of `tune eval`, copied into the run's summary and its exports' model cards."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner.config.environment import reveal
from tuner.core import atomic_files
from tuner.run.output.run_folder import CARD, STAMP, RunFolder
from tuner.run.publish.markdown import code, replace_section, table

log = logging.getLogger("tuner")

HEADING = "Scores"  # of that section in a card
_PREFIX = "eval_"  # of the final model's scores, among the summary's losses
_BUILT_IN = ("exact_match", "final_number", "json_valid", "json_match", "tool_name", "tool_arguments")


def record_scores(output_dir: Path) -> None:
    """Copy eval/scores.json to where the run's results are read. Rank 0 only. Before a run, there is nothing to do."""
    folder = RunFolder(Path(output_dir).expanduser())
    evaluation = atomic_files.read_json(folder.scores)
    if not evaluation or not folder.read_record():
        return
    for model in evaluation["models"]:
        if export := _export_of(model, folder):
            _update_cards(export, _section(evaluation, model))

    summary = atomic_files.read_json(folder.summary)
    # Until then the summary is the run's to write, and a final/ is that of an earlier, shorter run.
    if summary.get("status") != "finished":
        return
    finals = (model["scores"] for model in evaluation["models"] if _export_of(model, folder) == folder.final)
    final: dict[str, Any] = next(finals, {})
    scores = {name: value for name, value in summary["scores"].items() if not name.startswith(_PREFIX)}
    scores |= {_PREFIX + name: score["value"] for name, score in final.items()}
    with atomic_files.writing(folder.summary):
        atomic_files.replace_file(
            folder.summary, atomic_files.json_bytes(summary | {"scores": scores, "evaluation": evaluation})
        )


def _interval(score: Mapping[str, Any]) -> str:
    value, low, high = ("n/a" if score[key] is None else f"{score[key]:.3f}" for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def _export_of(model: Mapping[str, Any], folder: RunFolder) -> Path | None:
    """Which of the run's exports was scored, whole or through its adapter."""
    if model["label"] == "final":
        return folder.final
    path = Path(reveal(model["model"])).expanduser().resolve()
    return next((each for each in folder.exports() if path.is_relative_to(each.resolve())), None)


def _update_cards(export: Path, section: str) -> None:
    if not (export / STAMP).exists():
        return
    for card in sorted([*export.glob(CARD), *export.glob(f"*/{CARD}")]):
        if not replace_section(card, HEADING, section):
            log.info(f"{card} has been edited, so the scores were not written into it.")


def _may_be_published(name: str, model: Mapping[str, Any]) -> bool:
    """A score may be named after the text of a row: a key of its JSON, or whatever the user's scorer makes of it.

    A name of the user's scorer that every row shares is taken for the scorer's own choice.
    """
    if name in _BUILT_IN:
        return True
    return name.isidentifier() and model["scores"][name].get("rows") == model["rows"] > 1


def _section(evaluation: Mapping[str, Any], model: Mapping[str, Any]) -> str:
    columns = {"this model": model["scores"]}
    if base := next((each for each in evaluation["models"] if each["label"] == "base"), None):
        columns["base model"] = base["scores"]
    rows = (
        [code(name), *(_interval(scores[name]) if name in scores else "" for scores in columns.values())]
        for name in model["scores"]
        if _may_be_published(name, model)
    )
    return (
        f"Generated answers to {model['rows']:,} held-out rows of `dataset_{evaluation['split']}` "
        f"(hash {code(evaluation['rows_hash'])}), with their confidence intervals.\n\n"
        + table(["score", *columns], rows)
    )
