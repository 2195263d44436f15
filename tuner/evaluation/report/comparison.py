"""Runs side by side: what `tune report --json` prints, and all that the page is made from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tuner.evaluation.report.differences import compare_models
from tuner.evaluation.report.ranking import rank_sweep
from tuner.evaluation.report.run_record import RunRecord, read_run
from tuner.evaluation.report.samples import choose_samples
from tuner.evaluation.thumbnails import read_thumbnails
from tuner.run.output.run_folder import RunFolder
from tuner.run.output.sweep_folder import SweepFolder

_HELD_OUT = {"val": "Validation", "test": "Test"}


def compare(paths: Sequence[Path]) -> dict[str, Any]:
    """A sweep's folder stands for its runs that have started, in the order of their ranking."""
    sweeps = {path: rank_sweep(SweepFolder(path)) for path in paths if SweepFolder(path).exists()}
    paths = [each for path in paths for each in (_started(sweeps[path]) if path in sweeps else [path])]
    distinct = list({path.resolve(): path for path in paths}.values())
    runs = [read_run(path, name) for path, name in zip(distinct, _short_names(distinct), strict=True)]
    by_rows = _grouped([(run.evaluation["rows_hash"], run) for run in runs if run.evaluation])
    warnings = []
    if len(by_rows) > 1:
        warnings.append(f"Answers were scored on different rows, so the scores do not compare: {_named(by_rows)}.")
    for split, title in _HELD_OUT.items():
        key, names = f"token_hashes.{split}", (f"{split}_loss", f"initial_{split}_loss")
        measured = [run for run in runs if any(run.losses.get(name) is not None for name in names)]
        by_tokens = _grouped([(str(run.inputs[key]), run) for run in measured if key in run.inputs])
        if len(by_tokens) > 1:
            warnings.append(
                f"{title} losses were measured on different rows, or the same rows as other tokens, so they do not "
                f"compare: {_named(by_tokens)}."
            )
    thumbnails: dict[str, str] = {}
    for path in distinct:
        thumbnails |= read_thumbnails(RunFolder(path).evaluation)
    # Before the runs are copied, since this notes their damaged predictions.
    row_sets: list[dict[str, Any]] = [
        {
            "rows_hash": digest,
            "runs": [run.name for run in group],
            "samples": choose_samples(group, thumbnails),
            "comparisons": compare_models(group),
        }
        for digest, group in by_rows.items()
    ]
    shown = [digest for each in row_sets for sample in each["samples"] for digest in sample.get("images", ())]
    return {
        "format": 1,
        "runs": [asdict(run) | {"curves": {n: list(c.items()) for n, c in run.curves.items()}} for run in runs],
        "sweeps": list(sweeps.values()),
        "same_rows": len(by_rows) <= 1,
        "warnings": warnings,
        "row_sets": row_sets,
        "thumbnails": {digest: thumbnails[digest] for digest in shown if digest in thumbnails},  # for the page alone
        "differences": {
            "settings": _differences({run.name: run.settings for run in runs if run.settings}),
            "inputs": _differences({run.name: run.inputs for run in runs if run.inputs}),
        },
    }


def _started(sweep: Mapping[str, Any]) -> list[Path]:
    return [path for run in sweep["runs"] if RunFolder(path := Path(run["path"])).read_record()]


def _short_names(paths: Sequence[Path]) -> list[str]:
    """As many of the paths' last parts as tell them apart."""
    parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    longest = max(map(len, parts), default=0)
    depth = next((n for n in range(1, longest) if len({each[-n:] for each in parts}) == len(parts)), longest)
    return [str(Path(*each[-depth:])) for each in parts]


def _grouped(keyed: Sequence[tuple[str, RunRecord]]) -> dict[str, list[RunRecord]]:
    return {key: [run for other, run in keyed if other == key] for key, _ in keyed}


def _named(groups: Mapping[str, Sequence[RunRecord]]) -> str:
    return " versus ".join(", ".join(run.name for run in group) for group in groups.values())


def _differences(by_run: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    keys = sorted({key for values in by_run.values() for key in values})
    table = {key: {name: values.get(key) for name, values in by_run.items()} for key in keys}
    return {key: row for key, row in table.items() if any(value != next(iter(row.values())) for value in row.values())}
