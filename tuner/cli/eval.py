"""`tune eval`: score generated answers on the held-out rows. It is launched as a recipe is, and is its own `main`."""

import argparse
import json
import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from tuner.cli.arguments import add_config_arguments, tree_from
from tuner.cli.run import start
from tuner.config import Config
from tuner.config.generation_keys import check_generation_keys, for_generating
from tuner.config.loader import config_of
from tuner.config.schema import Recipe
from tuner.config.tree import Node
from tuner.errors import UserError
from tuner.launch import torchrun


@dataclass(frozen=True, kw_only=True)
class Evaluation(Recipe):
    """Takes the command's flags to each rank."""

    models: list[str]
    fail_below: float | None
    json: bool
    other_runs: list[Node]  # the configs of the run folders after the first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.epilog = "A run's folder stands for its config: tune eval runs/first, or tune eval runs/*"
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
    flags = torchrun.flags_from(args)
    trees = [tree_from(each) for each in _for_each_run(args)]
    for tree in trees:
        if "output_dir" not in tree.value:
            raise UserError(
                "output_dir is not set.\nName a run's folder, as in `tune eval runs/first`, or add output_dir=FOLDER "
                "for the predictions."
            )
    evaluation = Evaluation(
        "eval",
        Path(__file__),
        trains=False,
        models=args.model,
        fail_below=args.fail_below,
        json=args.json,
        other_runs=trees[1:],
    )
    start(trees[0], flags, evaluation)


def main(cfg: Config) -> None:
    from tuner.core import ranks
    from tuner.evaluation import results
    from tuner.evaluation.evaluator import check_threshold, evaluate

    asked = cfg.recipe
    assert isinstance(asked, Evaluation)
    configs = [cfg, *(config_of(tree, ranks.world_size()) for tree in asked.other_runs)]
    configs = [for_generating(each, ranks.world_size()) for each in configs]
    for each in configs:
        check_generation_keys(each, "eval")
        if asked.fail_below is not None and asked.fail_below > 1 and not each.eval.scorer:
            raise UserError(f"--fail-below is {asked.fail_below:g}, but scores go from 0 to 1. Write 0.8, or 80%.")
    evaluations = []
    for each in configs:
        if outcome := evaluate(each, asked.models, gated=asked.fail_below is not None):
            evaluations.append(outcome[0])
            if not asked.json:
                if asked.other_runs:
                    print(f"\n{each.output_dir}")
                results.print_results(*outcome)
    if evaluations and asked.json:
        print(results.as_json(*evaluations))
    if asked.fail_below is not None:
        for evaluation in evaluations:
            check_threshold(evaluation, asked.fail_below)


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

    def arguments(folder: str) -> argparse.Namespace:
        own = {
            "config": str(Path(folder) / "config.yaml"),
            "overrides": [f"output_dir={json.dumps(folder)}", *overrides],
        }
        return argparse.Namespace(**vars(args) | own)

    return [arguments(folder) for folder in distinct]


def _threshold(text: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a score, such as 0.8 or 80%")
    return value
