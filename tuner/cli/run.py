"""`tune run`: refuse what can be refused at once, then start the recipe here or under torchrun."""

import argparse
import logging
import os
import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from tuner.cli.arguments import add_config_arguments, tree_from
from tuner.config import Config
from tuner.config.generation_keys import generating_recipe, spelt_out
from tuner.config.loader import config_of
from tuner.config.schema import Recipe
from tuner.config.tree import Node
from tuner.errors import UserError
from tuner.launch import torchrun
from tuner.launch.console import say
from tuner.launch.exit_status import ExitStatus, interrupted, stop_signals
from tuner.launch.job_folder import JobSpec
from tuner.launch.launcher import launch
from tuner.launch.recipe_loader import check_bundled_job, with_recipe
from tuner.launch.worker import start_recipe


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
    args.recipe, *args.overrides = (word and spelt_out(word) for word in [args.recipe, *args.overrides])
    tree, flags = tree_from(args), torchrun.flags_from(args)
    start(tree, flags, args.recipe, args.smoke)


def start(tree: Node, flags: dict[str, str], named: Recipe | str | None, smoke: bool = False) -> None:
    """Here, or with `flags` under torchrun, and then it does not return."""
    if not flags:
        _refuse_outer_launcher()
    recipe = _check_quietly(tree, named, torchrun.world_size_of(flags))
    if smoke and recipe.trains is False:
        advice = "Leave it out." if recipe.name == "quantize" else "Use limit=2 instead."
        raise UserError(f"--smoke tries a training, and {recipe.name} trains nothing. {advice}")
    if not flags:
        _run_here(recipe, config_of(tree, world_size=1), smoke)
        return
    job = JobSpec(recipe, tree, os.getpid(), "OMP_NUM_THREADS" not in os.environ, torchrun.may_restart(flags), smoke)
    _exit(launch(job, flags))


def _refuse_outer_launcher() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(
            "tune was started by torchrun, so each process would train alone.\n"
            "Give torchrun's flags to tune instead: tune run --nproc_per_node N ..."
        )


def _check_quietly(tree: Node, named: Recipe | str | None, world_size: int | None) -> Recipe:
    """Rank 0 will give the notices."""
    logging.disable(logging.WARNING)
    try:
        cfg = config_of(tree, world_size)
        cfg = with_recipe(named or generating_recipe(cfg), cfg)
        check_bundled_job(cfg, world_size)
    finally:
        logging.disable(logging.NOTSET)
    assert cfg.recipe is not None
    return cfg.recipe


def _run_here(recipe: Recipe, cfg: Config, smoke: bool) -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        _exit(interrupted(number))

    before = {number: signal.signal(number, stop) for number in stop_signals()}
    try:
        start_recipe(recipe, cfg, smoke)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _exit(ending: ExitStatus) -> NoReturn:
    """Without waiting for threads, which may be downloading, or calling a machine that is gone."""
    with suppress(OSError, RuntimeError):  # a signal may arrive in the middle of a write
        sys.stdout.flush()
        say(ending.message)
    os._exit(ending.status)
