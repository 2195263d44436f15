"""`tune run`: start a recipe, here or under torchrun."""

import argparse

from tuner.cli.arguments import add_config_arguments, tree_from
from tuner.launch import torchrun
from tuner.launch.job import start_job
from tuner.launch.job_folder import JobRequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe",
        nargs="?",
        metavar="RECIPE",
        help="a bundled name, a file or a dotted module (the one that the config implies)",
    )
    add_config_arguments(parser)
    parser.add_argument("--smoke", action="store_true", help="try a few steps in a scratch folder; project the time")
    torchrun.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    tree = tree_from(args)
    start_job(JobRequest(tree, torchrun.flags_from(args), args.recipe, smoke=args.smoke))
