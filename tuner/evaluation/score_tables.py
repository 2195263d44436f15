"""An evaluation as `tune eval` prints it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tuner.core.terminal import print_table, printable
from tuner.data.notes import counted
from tuner.evaluation.confidence import Score
from tuner.evaluation.results import Scored
from tuner.evaluation.set_scores import differences
from tuner.run.publish.score_terms import MACRO_F1, PER_CLASS, confusions, majority_scores, verdict

_LINES_SHOWN = 30
_WIDEST_MATRIX = 10  # classes
_MISTAKES_SHOWN, _CONFUSIONS_SHOWN = 3, 10
_SHOWN_CHARACTERS, _NAME_CHARACTERS = 160, 40


def print_results(evaluation: dict[str, Any], results: Sequence[Scored]) -> None:
    """The scores of every model; then the last model's classes or fields, and its first mistakes."""
    models, metric = evaluation["models"], evaluation["metric"]
    if "trained" in models[0]:
        values = ", ".join(f"{each['label']} {each['trained'].get(metric, math.nan):.4g}" for each in models)
        rows_trained = counted(models[0]["trained"]["rows"], "trained row")
        print(printable(f"{metric} on {rows_trained}, which says nothing of new ones: {values}\n"))
    if not models[0]["rows"]:
        print("No row was held out from training, so there are no other scores.")
        return
    last = models[-1]
    _print_scores(models, metric)
    if sentences := [*_comparisons(models, metric), *_against_majority(last, metric)]:
        print(printable("\n" + "\n".join(sentences)))
    if "by_class" in last:
        _print_classes(last["label"], last["by_class"])
    if "by_field" in last:
        _print_fields(last["label"], last["by_field"])
    for mistake in [each for each in results[-1].predictions if not each["correct"]][:_MISTAKES_SHOWN]:
        print(printable(f"\n{last['label']} is wrong on {mistake['row']}"))
        texts = {
            "asked": mistake["prompt"][-1]["content"],
            "expected": mistake["expected"],
            "answer": mistake["answer"],
        }
        for title, text in texts.items():
            print(f"  {title:<9} {_shown(text)}")


def _cells(scores: Sequence[Score | None]) -> list[str]:
    """Several values of one score, in percent if all are shares."""
    shares = all(0 <= score["low"] <= score["high"] <= 1 for score in scores if score)
    form = "{value:.1%} ({low:.0%} to {high:.0%})" if shares else "{value:.4g} ({low:.4g} to {high:.4g})"
    return [form.format(**score) if score else "" for score in scores]


def _against_majority(model: Mapping[str, Any], metric: str) -> list[str]:
    if "by_class" not in model:
        return []
    majority = model["by_class"]["majority"]
    # The sentence before this one counts rows by the metric.
    by = "" if metric in ("exact_match", MACRO_F1) else " (by exact_match)"
    return [_against(f"always answering {_name(majority['name'])}{by}", model["label"], majority["versus"])]


def print_runs(names: Sequence[str], outcomes: Sequence[tuple[dict[str, Any], Sequence[Scored]]]) -> None:
    """A table for each set of rows that several runs were scored on. The runs stay in the order given."""
    by_rows: dict[tuple[str, str], list[tuple[str, dict[str, Any], Sequence[Scored]]]] = {}
    for name, (evaluation, results) in zip(names, outcomes, strict=True):
        if results[0].predictions:
            by_rows.setdefault((evaluation["rows_hash"], evaluation["metric"]), []).append((name, evaluation, results))
    if len(by_rows) > 1:
        print("\nThe runs were scored on different rows or by different metrics. Only those in one table compare.")
    for runs in by_rows.values():
        print()
        _print_side_by_side(runs)


def _print_side_by_side(runs: Sequence[tuple[str, dict[str, Any], Sequence[Scored]]]) -> None:
    """A line for each model. A base that the runs share is listed once."""
    _, evaluation, (*_, reference) = runs[0]
    first, metric = evaluation["models"][0], evaluation["metric"]
    lines: dict[str, tuple[Mapping[str, Score], str]] = {}
    if "by_class" in first:
        lines["majority class"] = (majority_scores(first["by_class"]["majority"]), "")
    bases = [model["scores"] for _, each, _ in runs for model in each["models"] if model["label"] == "base"]
    share_a_base = all(scores == bases[0] for scores in bases)
    for name, each, results in runs:
        for model, result in zip(each["models"], results, strict=True):
            label = name if result.label == "final" else f"{name} {result.label}"
            if result.label == "base":
                lines["base" if share_a_base else label] = (model["scores"], "")
            elif result is reference:
                lines[label] = (model["scores"], "")
            else:
                versus = differences(reference.predictions, result.predictions, [metric]).get(metric)
                lines[label] = (model["scores"], verdict(versus) if versus else "")
    shown = [name for name in dict.fromkeys([metric, MACRO_F1]) if name in first["scores"]]
    columns = [_cells([scores.get(name) for scores, _ in lines.values()]) for name in shown]
    headings = [f"{counted(first['rows'], 'row')} of dataset_{evaluation['split']}", *shown]
    table = zip(lines, *columns, (text for _, text in lines.values()), strict=True)
    print_table([*headings, "difference from the first run"], table, numbers=range(1, len(headings)))


def _print_scores(models: Sequence[Mapping[str, Any]], metric: str) -> None:
    columns = [(model["label"], model["scores"]) for model in models]
    if "by_class" in models[0]:
        columns.insert(0, ("majority class", majority_scores(models[0]["by_class"]["majority"])))
    names = list(dict.fromkeys([metric, *(name for model in models for name in model["scores"])]))
    table = []
    for name in names:
        scores = [column.get(name) for _, column in columns]
        rows = max((score["rows"] for score in scores if score), default=0)
        table.append([_shown(name), f"{rows:,}", *_cells(scores)])
    _print_lines(["score (95% interval)", "rows", *(label for label, _ in columns)], table, "scores")


def _comparisons(models: Sequence[Mapping[str, Any]], metric: str) -> Iterable[str]:
    for model in models[1:]:
        label, versus = model["versus"]["label"], model["versus"]["scores"]
        by_row = "exact_match" if metric == MACRO_F1 else metric
        if by_row in versus:
            yield _against(label, model["label"], versus[by_row])
        if MACRO_F1 in versus:
            points = 100 * versus[MACRO_F1]["difference"]
            yield f"Its {MACRO_F1} differs by {points:+.1f} points, which {verdict(versus[MACRO_F1])}."


def _against(other: str, label: str, difference: Mapping[str, Any]) -> str:
    counts = f"gains {counted(difference['gained'], 'row')} and loses {difference['lost']:,}"
    return f"Against {other}, {label} {counts}. The difference {verdict(difference)}."


def _print_classes(label: str, by_class: Mapping[str, Any]) -> None:
    classes, confusion = by_class["classes"], by_class["confusion"]
    names = [_name(each["name"]) for each in classes]
    table = [[name, *_precision_and_recall(each)] for name, each in zip(names, classes, strict=True)]
    print()
    _print_lines([f"{label}, by class", "rows", *PER_CLASS], table, "classes")
    if len(classes) <= _WIDEST_MATRIX:
        print()
        table = [[name, *(f"{count:,}" for count in counts)] for name, counts in zip(names, confusion, strict=True)]
        _print_lines(["expected \\ answered", *names, "no class"], table, "classes")
    elif mistaken := confusions(confusion, names)[:_CONFUSIONS_SHOWN]:
        print()
        table = [[wanted, given, f"{count:,}"] for wanted, given, count in mistaken]
        print_table(["most often confused: expected", "answered", "rows"], table, numbers=[2])


def _print_fields(label: str, by_field: Mapping[str, Mapping[str, Any]]) -> None:
    print()
    table = [[_name(name), *_precision_and_recall(field)] for name, field in by_field.items()]
    _print_lines([f"{label}, by field", "rows", *PER_CLASS], table, "fields")
    table = [
        [_name(name), f"{len(each['classes'])}", *_cells([each[MACRO_F1], each["majority"]["accuracy"]])]
        for name, field in by_field.items()
        if (each := field.get("by_class"))
    ]
    if table:
        print()
        _print_lines(["field", "classes", MACRO_F1, "majority class's accuracy"], table, "fields")


def _precision_and_recall(scores: Mapping[str, Any]) -> list[str]:
    return [f"{scores['rows']:,}", *_cells([scores[name] for name in PER_CLASS])]


def _print_lines(headings: Sequence[str], table: Sequence[Sequence[str]], noun: str) -> None:
    print_table(headings, table[:_LINES_SHOWN], numbers=range(1, len(headings)))
    if len(table) > _LINES_SHOWN:
        print(f"--json has {len(table) - _LINES_SHOWN:,} more {noun}.")


def _name(text: str) -> str:
    return _shown(text, _NAME_CHARACTERS)


def _shown(text: str, most: int = _SHOWN_CHARACTERS) -> str:
    line = printable(text.replace("\n", "\\n"))
    return line if len(line) <= most else f"{line[:most]}..."
