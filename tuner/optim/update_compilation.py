"""When to compile an update that rounds or quantises. Uncompiled, it makes some 70 passes over every weight."""

import logging
import math

import torch
from torch.optim import Optimizer

from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.stage import Stages
from tuner.optim.low_bit_adamw import LowBitAdamW
from tuner.optim.muon import Muon
from tuner.parallel.compilation import why_not_compile

log = logging.getLogger("tuner")
# A rank's trained values times the run's steps: about a minute of uncompiled updates, by where the weights are.
_UPDATES_THAT_REPAY = {"cpu": 4e8, "cuda": 1e11}


def compile_update_for_length(optimizer: Optimizer, stages: Stages, cfg: Config, total_steps: int) -> None:
    """Collective. All ranks choose alike, so that replicas round alike; and so does a resumed run."""
    if not isinstance(optimizer, LowBitAdamW | Muon) or optimizer.is_compiled:
        return
    if isinstance(optimizer, Muon) and not optimizer.rounds_stochastically:
        return
    device = torch.device("cpu") if stages.offloaded else stages.mesh.device
    values = sum(math.prod(shard.sizes) for shard in stages.shards if shard.parameter.requires_grad)
    repays = values * total_steps >= _UPDATES_THAT_REPAY[device.type]
    votes = ranks.from_all_ranks((repays, why_not_compile(device)))
    if cfg.compile is not True and not any(repays for repays, _ in votes):
        return
    slow = "The optimizer's update runs uncompiled, which can take half of each step or more"
    if cfg.compile is False:
        log.warning(f"{slow}: {cfg.describe('compile')}.\nSet compile=auto to speed it up.")
    elif lacking := next((lacking for _, lacking in votes if lacking), None):
        log.warning(f"{slow}: {lacking}.")
    else:
        log.info("Compiling the optimizer's update: the next step takes longer.")
        optimizer.compile_update(may_fail=cfg.compile == "auto")
