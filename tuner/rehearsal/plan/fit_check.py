"""How much memory a rank has, and whether a job that is starting can fit in it."""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tuner.config import Config
from tuner.config.data_checks import has_rows
from tuner.config.layout import Layout, check_layout
from tuner.core import ranks
from tuner.core.devices import resolve_device
from tuner.core.hardware import hardware
from tuner.errors import UserError
from tuner.models.families import architecture_of
from tuner.models.hub import describe_model, description_at_hand
from tuner.rehearsal.plan.heuristic import guess_peak, row_tokens

log = logging.getLogger("tuner")

GIB = 2**30
USABLE = 0.9  # the rest is for CUDA's context, NCCL's buffers and the gaps between tensors
_EASY = 0.6  # a job that is guessed to need less than this share is not traced
_PATIENCE_S = 120
_CHILD = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); print(pickle.load(sys.stdin.buffer)())"


def warn_if_too_large(run_recipe: Callable[[Config], None], cfg: Config) -> None:
    """Call it before the recipe. What it can't work out is left for the run itself to find."""
    if ranks.rank() > 0 or not has_rows(cfg) or (cfg.recipe and cfg.recipe.trains is False):
        return
    with suppress(UserError, subprocess.SubprocessError):
        device, layout = resolve_device(cfg), check_layout(cfg, ranks.world_size())
        # Only a job on GPUs is worth a request to the hub.
        describe = describe_model if device == "cuda" else description_at_hand
        if (config := describe(cfg.model)) is None:
            return
        architecture = architecture_of(config, cfg.model.path)
        row, per_node = row_tokens(cfg, architecture), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        memory = hardware().memory(device, per_node)
        guess = guess_peak(cfg, architecture, layout, row)
        if cfg.teacher and (teacher := describe(cfg.teacher)):
            sharers = layout.world_size // layout.dp_replicate
            guess += 4 * architecture_of(teacher, cfg.teacher.path).parameter_count / sharers
        if guess < _EASY * memory:
            return
        log.info("Checking that the job fits in memory.")
        # In a process of its own, so that nothing of the trace reaches the run.
        work = pickle.dumps(sys.path) + pickle.dumps(partial(_traced_peak, run_recipe, cfg, layout))
        child = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD], input=work, capture_output=True, timeout=_PATIENCE_S, check=True
        )
        peak = int(child.stdout.split()[-1])
        if peak > USABLE * memory:
            nodes = layout.world_size // per_node
            flags = f"--nproc_per_node {per_node}" + (f" --nnodes {nodes}" if nodes > 1 else "")
            log.warning(
                f"This job will not fit if its rows reach {row:,} tokens: a rank would need {peak / GIB:.1f} GiB, and "
                f"has {memory / GIB:.1f} GiB, of which {USABLE * memory / GIB:.1f} can hold tensors.\n"
                f"`tune plan {flags}`, with the same config and overrides, lists what would fit."
            )


def _traced_peak(run_recipe: Callable[[Config], None], cfg: Config, layout: Layout) -> int:
    from tuner.rehearsal.job import job_of
    from tuner.rehearsal.plan.memory_estimate import estimate

    return estimate(job_of(run_recipe, cfg, layout)).peak
