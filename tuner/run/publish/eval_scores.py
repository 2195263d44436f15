"""The scores of `tune eval`, copied into the run's summary and its exports' model cards."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tuner.config.environment import reveal
from tuner.core import atomic_files
from tuner.run.output.run_folder import CARD, STAMP, RunFolder
from tuner.run.publish.markdown import code, replace_section, table
from tuner.run.publish.score_terms import MACRO_F1, PER_CLASS, majority_scores, verdict

log = logging.getLogger("tuner")

HEADING = "Scores"  # of that section in a card
_PREFIX = "eval_"  # of the final model's scores, among the summary's losses
_BUILT_IN = ("exact_match", "final_number", "json_valid", "json_match", "tool_name", "tool_arguments")
_MOST_LISTED = 12  # classes or fields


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
    if majority := model.get("by_class", {}).get("majority"):
        columns["majority class"] = majority_scores(majority)
    names = [name for name in model["scores"] if _may_be_published(name, model)]
    rows = (
        [code(name), *(_interval(scores[name]) if name in scores else "" for scores in columns.values())]
        for name in names
    )
    parts = [
        f"Generated answers to {model['rows']:,} held-out rows of `dataset_{evaluation['split']}` "
        f"(hash {code(evaluation['rows_hash'])}), with their confidence intervals.",
        table(["score", *columns], rows),
        "\n".join(_comparisons(model, [name for name in names if name in (evaluation["metric"], MACRO_F1)])),
        *(_classes(model["by_class"]) if "by_class" in model else ()),
        *(_fields(model["by_field"]) if "by_field" in model else ()),
    ]
    return "\n\n".join(filter(None, parts))


def _comparisons(model: Mapping[str, Any], names: list[str]) -> Iterator[str]:
    versus = model.get("versus", {})
    for name, each in versus["scores"].items() if versus.get("label") == "base" else ():
        if name in names:
            yield f"- {code(name)} differs from the base model's by {each['difference']:+.3f}, which {verdict(each)}."
    if "by_class" in model:
        each = model["by_class"]["majority"]["versus"]
        yield f"- `exact_match` differs from the majority class's by {each['difference']:+.3f}, which {verdict(each)}."


def _classes(by_class: Mapping[str, Any]) -> Iterator[str]:
    classes, confusion = by_class["classes"], by_class["confusion"]
    yield from _numbered("class", "classes", classes)
    if len(classes) <= _MOST_LISTED:
        numbers = [str(number) for number in range(1, len(classes) + 1)]
        rows = (
            [number, *(f"{count:,}" for count in counts)] for number, counts in zip(numbers, confusion, strict=True)
        )
        yield table(["expected class", *(f"answered {number}" for number in numbers), "no class"], rows)


def _fields(by_field: Mapping[str, Any]) -> Iterator[str]:
    return _numbered("field", "fields", list(by_field.values()))


def _numbered(noun: str, plural: str, entries: list[Mapping[str, Any]]) -> Iterator[str]:
    """A card is published, and the name of a class or a field is text from the rows."""
    listed = entries[:_MOST_LISTED]
    which = f"The {plural}" if listed == entries else f"The first {len(listed)} of {len(entries)} {plural}"
    yield f"{which}, from the most frequent. Their names come from the rows, so only the run's `eval/` has them."
    yield table(
        [noun, "rows", *PER_CLASS],
        (
            [str(number), f"{each['rows']:,}", *(_interval(each[name]) for name in PER_CLASS)]
            for number, each in enumerate(listed, 1)
        ),
    )
