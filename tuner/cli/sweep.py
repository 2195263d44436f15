"""`tune sweep`: a run for each combination of some settings, and then their ranking."""

import argparse
import json
import logging
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from typing import Any

from tuner.cli.arguments import add_config_arguments, tree_from
from tuner.core.terminal import print_table, printable
from tuner.errors import RunError, UserError
from tuner.evaluation.report.ranking import rank_sweep
from tuner.launch import torchrun
from tuner.launch.config_source import read_config
from tuner.launch.console import without_notices
from tuner.launch.job_folder import JobRequest
from tuner.run.output.sweep_folder import SweepFolder
from tuner.sweep.combinations import read_variations
from tuner.sweep.plan import plan_sweep
from tuner.sweep.runner import Sweep

log = logging.getLogger("tuner")

_SHOWN_CHARACTERS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="as for tune run (the one that the config implies)")
    add_config_arguments(parser)
    parser.add_argument(
        "--vary",
        action="append",
        required=True,
        metavar="KEY=A,B",
        help="a key and the values to try; repeat it to try every combination",
    )
    parser.add_argument("--json", action="store_true", help="print the ranking as JSON")
    parser.epilog = "For example: tune sweep --config my.yaml --vary optimizer.lr=1e-4,3e-4 --vary epochs=1,3"
    torchrun.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    varied = read_variations(args.vary, [args.recipe or "", *args.overrides])
    config, flags = read_config(args.config), torchrun.flags_from(args)  # once: the file may be a pipe

    def read_job(more: Sequence[str]) -> JobRequest:
        words = argparse.Namespace(config=deepcopy(config), recipe=args.recipe, overrides=[*args.overrides, *more])
        with without_notices():
            return JobRequest(tree_from(words), flags, words.recipe)

    folder, runs = plan_sweep(read_job, varied)
    sweep = Sweep(folder, runs)
    # Whatever a recipe prints would break --json.
    with redirect_stdout(sys.stderr), sweep.checked() as waiting:
        outcome = sweep.launch(waiting)
        with sweep.writing():
            ranking = rank_sweep(folder)
            _write_report(folder)
    if args.json:
        print(json.dumps(ranking))
    else:
        _print_ranking(ranking)
    if outcome.stop:
        raise outcome.stop
    if any(each["status"] == "finished" for each in ranking["runs"]):
        log.info("%s", printable(f"To score the runs' answers: tune eval {shlex.quote(str(folder.root))}"))
    if outcome.failed:
        raise RunError(
            f"{len(outcome.failed)} of {len(runs)} runs failed: {', '.join(outcome.failed)}.\n"
            "The same command tries them again."
        )


def _write_report(folder: SweepFolder) -> None:
    from tuner.evaluation.report.comparison import compare
    from tuner.evaluation.report.page import write_page  # imports matplotlib

    try:
        write_page(folder.report, compare([folder.root]))
        log.info("%s", printable(f"\nThe runs are drawn side by side in {folder.report}."))
    except UserError as error:  # the runs are whole, and the ranking is still to be shown
        log.warning("%s", f"{error} For that, use: tune report {shlex.quote(str(folder.root))} --output FILE")


def _print_ranking(ranking: Mapping[str, Any]) -> None:
    runs = ranking["runs"]
    keys = list(dict.fromkeys(key for each in runs for key in each["values"]))
    measure = " / ".join(dict.fromkeys(each["measure"] for each in runs if each["measure"]))
    columns = {
        "group": [str(each["group"] or "") if not ranking["ranked"] else "" for each in runs],
        "rank": [str(each["rank"] or "") for each in runs],
        "run": [each["name"] for each in runs],
        **{key: [_shown(each["values"].get(key, "")) for each in runs] for key in keys},
        measure: ["" if each["value"] is None else f"{each['value']:#.4g}" for each in runs],
        "status": [each["status"] for each in runs],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    if "rank" not in columns:
        columns.pop("group", None)
    numbers = [index for index, title in enumerate(columns) if title in ("group", "rank", measure)]
    print()
    print_table(list(columns), zip(*columns.values(), strict=True), numbers)
    print(printable(f"\n{ranking['note']}"))
    if ranking["ranked"]:
        print(printable(f"The best model is {runs[0]['path']}/{runs[0]['model']}."))


def _shown(text: str) -> str:
    line = text.replace("\n", "\\n")
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]}..."
