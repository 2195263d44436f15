"""One rank of a job: what happens around a recipe's `main`. torch is imported late, once signals are in hand."""

import ctypes
import logging
import os
import random
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from tuner.config import Config
from tuner.config.layout import check_layout
from tuner.config.loader import config_of
from tuner.config.run_checks import group_timeout
from tuner.config.schema import Recipe
from tuner.config.writer import with_values
from tuner.core import process
from tuner.core.process import stop_signals
from tuner.errors import UserError
from tuner.launch.console import prepare_to_exit, say, set_up_logging, without_notices
from tuner.launch.exit_status import ExitStatus, Kind, done, exit_status_of
from tuner.launch.job_folder import JobFolder, JobSpec, Worker
from tuner.launch.recipe_loader import import_recipe, with_recipe
from tuner.launch.rendezvous import open_group
from tuner.launch.start_up import end_start_up, hold_garbage_collection

# The other ranks wait while rank 0 downloads a model or tokenises data. Hung steps have a watchdog of their own.
GROUP_TIMEOUT = timedelta(hours=24)
_PARTING_S = 2
_PR_SET_PDEATHSIG = 1


def run_recipe(recipe: Recipe | str | None, cfg: Config) -> None:
    import numpy
    import torch

    cfg = with_recipe(recipe, cfg)
    assert cfg.recipe is not None
    module = import_recipe(cfg.recipe)
    if cfg.recipe.trains:  # claim_output would too, but only once the rows are tokenised
        from tuner.core.ranks import world_size
        from tuner.optim.optimizer import check_optimizer

        check_optimizer(cfg, check_layout(cfg, world_size()))
    random.seed(cfg.seed)
    numpy.random.seed(cfg.seed % 2**32)
    torch.manual_seed(cfg.seed % 2**64)
    end_start_up()
    module.main(cfg)
    _warn_of_unread_keys(cfg)


def _warn_of_unread_keys(cfg: Config) -> None:
    """Only once the recipe has returned, since it may read a key at any time."""
    from tuner.core.ranks import from_all_ranks

    if not cfg.custom:
        return
    # A pipeline's stages run different code, so one rank reading a key is enough.
    for key in sorted(set.intersection(*map(set, from_all_ranks(cfg.custom.unread())))):
        origin = cfg.origins.get(key, "in the config")
        logging.getLogger("tuner").warning(f"{key} is set ({origin}), but the recipe has not read it.")


def start_recipe(recipe: Recipe, cfg: Config, smoke: bool) -> None:
    """What `tune run` does on each rank."""
    from tuner.rehearsal.plan.fit_check import warn_if_too_large

    cfg = with_recipe(recipe, cfg)
    if cfg.sync_to and recipe.trains is not False and not smoke:
        cfg = with_recipe(recipe, _restored(cfg))
    # With the bundled recipe that the config implies: a user's own may do things that must not happen twice.
    warn_if_too_large(partial(run_recipe, None), cfg)
    if smoke:
        from tuner.rehearsal.smoke import smoke_test

        smoke_test(partial(run_recipe, recipe), cfg)
    else:
        run_recipe(recipe, cfg)


def _restored(cfg: Config) -> Config:
    """Before the recipe, since a resumed run takes its defaults, and perhaps its rows, from its folder."""
    from tuner.core import ranks
    from tuner.run.mirror.mirror import Mirror

    if not ranks.on_rank_zero(lambda: Mirror(cfg).restore()) or cfg.tree is None:
        return cfg
    with without_notices():  # they have been given
        return config_of(cfg.tree, ranks.world_size())


def divide_threads(local_ranks: int) -> None:
    """Call this before torch is imported, so that its default is still that of the whole machine."""
    os.environ.pop("OMP_NUM_THREADS", None)  # torchrun's own default is one thread a rank
    import torch

    torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def die_with(parent_pid: int, number: signal.Signals = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent_pid:
        os._exit(1)


def main(folder: JobFolder) -> None:
    # Until the run installs its handlers, the kernel ends the process: a Python handler would wait for a collective.
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    hold_garbage_collection()
    job, me = folder.read_job(), Worker.from_torchrun()
    die_with(job.launcher_pid)
    folder.report(me)
    set_up_logging(me.rank)
    logging.getLogger("tuner").propagate = False
    if job.divide_threads:
        divide_threads(me.local_size)

    world_size, store, environment = int(os.environ["WORLD_SIZE"]), None, None
    try:
        store = open_group(job.may_restart, GROUP_TIMEOUT) if world_size > 1 else None
        cfg = _config(job, me, world_size)
        environment = cfg.environment
        if world_size > 1 and me.rank == 0:  # the others may wait while it reads, but it never waits long for them
            import torch.distributed as dist

            dist.group.WORLD.set_timeout(group_timeout(cfg))  # type: ignore[union-attr]
        with process.under(job.policy):
            start_recipe(job.recipe, cfg, job.smoke)
        ending = done()
    except BaseException as error:
        ending = exit_status_of(error, me.rank)
    prepare_to_exit()
    try:
        folder.report(replace(me, ending=ending), environment)
    except OSError:  # a full disk; the launcher will take this for a death
        say(ending.message)
        os._exit(1)
    _leave(ending, store, world_size, job)


def _config(job: JobSpec, me: Worker, world_size: int) -> Config:
    from tuner.core.ranks import from_all_ranks

    cfg = config_of(job.tree, world_size)
    if me.nodes > 1:
        # Each node may have its own password for a logger or a recipe.
        first, *others = from_all_ranks(_without_paths(with_values(cfg, except_under=("custom", "metric_logger"))))
        for rank, other in enumerate(others, start=1):
            if key := next((key for key in first if first[key] != other.get(key)), None):
                if any(path[0] == key for path in cfg.environment.references):
                    raise UserError(
                        f"{key} differs between rank 0 and rank {rank}.\n"
                        "Give every node the same config, overrides and environment variables."
                    )
                raise UserError(
                    f"{key} is {first[key]} on rank 0, but {other.get(key)} on rank {rank}.\n"
                    "Give every node the same config and overrides."
                )
    return cfg


def _without_paths(value: Any) -> Any:
    """Machines may mount the same files in different places."""
    if isinstance(value, dict):
        return {key: _without_paths(inner) for key, inner in value.items() if key not in ("path", "output_dir")}
    return [_without_paths(inner) for inner in value] if isinstance(value, list) else value


def _leave(ending: ExitStatus, store: Any, world_size: int, job: JobSpec) -> None:
    """The launcher has the ending. To torchrun all is well, unless it should restart the job."""
    import torch.distributed as dist

    if store is not None and not ending.worth_a_restart:
        # Closing a connection drops what is still in flight on it, such as rank 0's last broadcast.
        with suppress(RuntimeError):
            deadline = time.monotonic() + _PARTING_S
            arrived = store.add("tune/ended", 1)
            while arrived < world_size and time.monotonic() < deadline:
                time.sleep(0.02)
                arrived = store.add("tune/ended", 0)
    if ending.kind != Kind.DONE:  # a broken group may never finish closing
        os._exit(1 if job.may_restart and ending.worth_a_restart else 0)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(JobFolder(Path(sys.argv[1])))
