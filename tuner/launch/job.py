"""Starting a job, for a command or a Python call: refuse what can be refused at once, then run it."""

import os
import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import NoReturn

import psutil

from tuner.config import Config
from tuner.config.generation_keys import generating_recipe
from tuner.config.loader import config_of
from tuner.config.schema import Recipe
from tuner.core import process
from tuner.core.process import stop_signals
from tuner.errors import UserError
from tuner.launch import torchrun
from tuner.launch.console import announce, without_notices
from tuner.launch.exit_status import ExitStatus, interrupted
from tuner.launch.job_folder import JobRequest, JobSpec
from tuner.launch.launcher import launch
from tuner.launch.recipe_loader import check_bundled_job, with_recipe
from tuner.launch.worker import start_recipe


def start_job(request: JobRequest) -> None:
    """In this process, or with `flags` under torchrun, and then it does not return."""
    tree, flags = request.tree, request.flags
    if not flags:
        _refuse_outer_launcher()
    recipe = check_quietly(request)
    policy = process.Policy(owns_process=True, started=request.started or psutil.Process().create_time())
    if not flags:
        with process.under(policy):
            _run_here(recipe, config_of(tree, world_size=1), request.smoke)
        return
    divide_threads = "OMP_NUM_THREADS" not in os.environ
    job = JobSpec(recipe, tree, os.getpid(), divide_threads, torchrun.may_restart(flags), policy, request.smoke)
    _exit(launch(job, flags))


def _refuse_outer_launcher() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(
            "tune was started by torchrun, so each process would train alone.\n"
            "Give torchrun's flags to tune instead: tune run --nproc_per_node N ..."
        )


def check_quietly(request: JobRequest) -> Recipe:
    """Rank 0 will give the notices."""
    world_size = torchrun.world_size_of(request.flags)
    with without_notices():
        cfg = config_of(request.tree, world_size)
        cfg = with_recipe(request.recipe or generating_recipe(cfg), cfg)
        assert cfg.recipe is not None
        if cfg.recipe.trains is False:
            _refuse_as_training(request, cfg.recipe.name)
        check_bundled_job(cfg, world_size)
    if request.must_train:
        _ = cfg.output_path  # where its result will be
    return cfg.recipe


def _refuse_as_training(request: JobRequest, name: str) -> None:
    if request.smoke:
        advice = "Leave it out." if name == "quantize" else "Use limit=2 instead."
        raise UserError(f"--smoke tries a training, and {name} trains nothing. {advice}")
    if request.must_train:
        instead = "tuner.generate" if name == "generate" else f"`tune run {name}`"
        raise UserError(f"The call names or implies the recipe {name}, which trains nothing. Use {instead} for that.")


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
        announce(ending)
    os._exit(ending.status)
