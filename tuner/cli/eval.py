"""`tune eval`: score generated answers on the held-out rows."""

import argparse
import logging
import math
import os
import shlex
from pathlib import Path

from tuner.cli.arguments import add_config_arguments, tree_from
from tuner.config import bundled
from tuner.errors import UserError
from tuner.evaluation.report.ranking import rank_sweep
from tuner.launch import torchrun
from tuner.launch.eval_job import Output, evaluation_of
from tuner.launch.job import start_job
from tuner.launch.job_folder import JobRequest
from tuner.run.output.sweep_folder import SweepFolder, without_sweep_files

log = logging.getLogger("tuner")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.epilog = "Name the folder of a run or of a sweep, or several: tune eval runs/first, or tune eval runs/*"
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="M",
        help="a folder, hub id or adapter, or base, final or best; repeat it to compare (default: base and final)",
    )
    parser.add_argument(
        "--fail-below",
        type=_threshold,
        metavar="X",
        help="exit with 1 if a model, the base aside, scores less: 0.8, 80%%",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as a list, with an object a model")
    torchrun.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    sweeps = _expand_sweeps(args)
    trees = [tree_from(each) for each in _for_each_run(args)]
    output: Output = "json" if args.json else "table"
    evaluation = evaluation_of(trees, models=args.model, fail_below=args.fail_below, output=output, sweeps=sweeps)
    start_job(JobRequest(trees[0], torchrun.flags_from(args), evaluation))


def _expand_sweeps(args: argparse.Namespace) -> list[str]:
    """Put each sweep's finished runs in its place, in the order of their ranking. Returns the sweeps' folders."""
    words, sweeps = without_sweep_files(args.overrides), []
    if args.config and SweepFolder(Path(args.config)).exists():
        words, args.config = [args.config, *words], None
    args.overrides = []
    for word in words:
        if not (folder := SweepFolder(Path(word))).exists():
            args.overrides.append(word)
            continue
        runs = rank_sweep(folder)["runs"]
        finished = [each["path"] for each in runs if each["status"] == "finished"]
        if not finished:
            raise UserError(f"The sweep in {word} has no finished run to score. Run its command again to continue it.")
        if unfinished := [each["name"] for each in runs if each["status"] != "finished"]:
            log.warning(f"These runs of {word} have not finished, and are left out: {', '.join(unfinished)}.")
        args.overrides += finished
        sweeps.append(word)
    return sweeps


def _for_each_run(args: argparse.Namespace) -> list[argparse.Namespace]:
    """`tune eval RUN` reads the run's config, and scores what is in that folder even if it has been moved."""
    # Path.is_dir raises on an override that is too long for a file's name.
    given = [word for word in [args.config, *args.overrides] if word and os.path.isdir(word)]  # noqa: PTH112
    folders = [word for word in given if (Path(word) / "config.yaml").is_file()]
    if stray := next((word for word in given if word not in folders and word != args.config), None):
        raise UserError(
            f"{stray} is not a run's folder: it has no config.yaml. To score a model, add --model {shlex.quote(stray)}."
        )
    if not folders:
        return [args]
    if args.config not in (None, folders[0]):
        raise UserError(
            f"{folders[-1]} is a run's folder, but {args.config} already gives the config.\n"
            f"To compare, add --model final --model {shlex.quote(str(Path(folders[-1]) / 'final'))}."
        )
    overrides = [word for word in args.overrides if word not in folders]
    distinct = {Path(folder).resolve(): folder for folder in folders}.values()
    if len(distinct) > 1 and any(word.startswith("output_dir=") for word in overrides):
        raise UserError("Several runs are named, and each is scored into its own folder. Remove output_dir.")

    return [
        argparse.Namespace(**vars(args) | {"config": _as_path(folder), "overrides": [*overrides]})
        for folder in distinct
    ]


def _as_path(folder: str) -> str:
    """So that it is not taken for the bundled config of the same name."""
    return f"./{folder}" if folder in bundled.configs() else folder


def _threshold(text: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a score, such as 0.8 or 80%")
    return value
