"""`tune report`: one HTML page that compares runs."""

import argparse
import json
import logging
from pathlib import Path

from tuner.config.local_paths import local_path
from tuner.core.terminal import one_line
from tuner.errors import UserError
from tuner.run.output.sweep_folder import SweepFolder, without_sweep_files

log = logging.getLogger("tuner")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="the output_dir or the sync_to of a run or a sweep, finished or not"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="where the page goes (default: report.html, here or in a sweep's folder)"
    )
    parser.add_argument("--json", action="store_true", help="print the same as JSON; write a page only with --output")


def run(args: argparse.Namespace) -> None:
    from tuner.evaluation.report.remote_runs import compare_anywhere  # too slow for --help and completion

    runs = without_sweep_files(args.runs) or args.runs
    sweep = SweepFolder(Path(runs[0]).expanduser())
    output = args.output or (str(sweep.report) if len(runs) == 1 and sweep.exists() else "report.html")
    page = None if args.json and args.output is None else local_path(output, f"--output is {output}")
    try:
        report = compare_anywhere(runs)
    except PermissionError as error:
        raise UserError(f"{error.filename} cannot be read. Give this user access to it.") from None
    problems = [f"{each['name']}: {problem}" for each in report["runs"] for problem in each["problems"]]
    for warning in problems + report["warnings"]:
        log.warning(one_line(warning))
    if page:
        from tuner.evaluation.report.page import write_page  # imports matplotlib

        write_page(page, report)
    del report["thumbnails"]
    print(json.dumps(report) if args.json else page)
