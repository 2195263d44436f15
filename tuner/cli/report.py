"""`tune report`: one HTML page that compares runs."""

import argparse
import json
import logging
from pathlib import Path

from tuner.config.local_paths import local_path
from tuner.core import atomic_files
from tuner.core.terminal import one_line
from tuner.errors import UserError
from tuner.evaluation.report.comparison import compare

log = logging.getLogger("tuner")

_OURS = b'<meta name="generator" content="tune report">'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="the output_dir of a run, finished or not")
    parser.add_argument("-o", "--output", metavar="FILE", help="where the page goes (default: report.html)")
    parser.add_argument("--json", action="store_true", help="print the same as JSON; write a page only with --output")


def run(args: argparse.Namespace) -> None:
    output = args.output or "report.html"
    page = None if args.json and args.output is None else local_path(output, f"--output is {output}")
    try:
        report = compare([local_path(each, f"A run is {each}") for each in args.runs])
    except PermissionError as error:
        raise UserError(f"{error.filename} cannot be read. Give this user access to it.") from None
    problems = [f"{each['name']}: {problem}" for each in report["runs"] for problem in each["problems"]]
    for warning in problems + report["warnings"]:
        log.warning(one_line(warning))
    if page:
        from tuner.evaluation.report.page import render  # imports matplotlib

        with atomic_files.writing(page, UserError):
            if page.exists() and not _is_a_report(page):
                raise UserError(f"{page} exists, and is not a page that tune wrote. Name another file with --output.")
            page.parent.mkdir(parents=True, exist_ok=True)
            atomic_files.replace_file(page, render(report))
    print(json.dumps(report) if args.json else page)


def _is_a_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _OURS in file.read(256)
