"""A recipe that trains nothing, and does what `custom.do` says so that the launcher can be watched."""

import json
import logging
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tuner.core.ranks import from_all_ranks, rank, world_size
from tuner.errors import Stopped, UserError


def main(cfg):
    folder = Path(cfg.output_dir)
    globals()[cfg.custom.do](folder)
    logging.getLogger("tuner").info("reached the end")
    facts = {"seed": torch.initial_seed(), "threads": torch.get_num_threads(), "recipe": cfg.recipe.name}
    (folder / f"facts_{rank()}.json").write_text(json.dumps(facts | {"ranks": from_all_ranks(rank())}))


def nothing(folder):
    pass


def refuse(folder):
    if rank() == world_size() - 1:
        raise UserError("the last rank says no")


def crash(folder):
    if rank() == 1:
        raise ZeroDivisionError("planted")


def crash_once(folder):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        crash(folder)


def wait(folder):
    """Outside any collective, like a rank on NCCL: it would never notice that another is gone."""
    _announce(folder)
    time.sleep(600)


def wait_in_a_collective(folder):
    _announce(folder)
    if rank() == 0:
        time.sleep(600)
    dist.barrier()


def hang(folder):
    if rank() == 1:
        time.sleep(600)


def save_on_signal(folder):
    received = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: received.append(number))
    _announce(folder)
    while not (number := max(from_all_ranks(max(received, default=0)))):
        time.sleep(0.05)
    logging.getLogger("tuner").info("saving")
    time.sleep(float(os.environ.get("SAVE_SECONDS", 0.5)))
    (folder / f"saved_{rank()}").touch()
    raise Stopped(number, "Saved.")


def _announce(folder):
    (folder / f"partial_{rank()}").write_text(str(os.getpid()))
    (folder / f"partial_{rank()}").rename(folder / f"pid_{rank()}")
