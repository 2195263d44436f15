"""Trading time against memory inside a rank: activation checkpointing and offloading."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from tuner.config.schema import Config
from tuner.core.stage import Stages
from tuner.parallel.activation_offload import Offloader

log = logging.getLogger("tuner")


class Checkpointed:
    """Stands in for a block's `forward`, so that no wrapper module changes a name."""

    def __init__(self, forward: Callable[..., Any], recompute: bool, offloader: Offloader | None) -> None:
        self.forward = forward
        self.recompute = recompute
        self.offloader = offloader

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.offloader or nullcontext():
            if self.recompute and torch.is_grad_enabled():
                return checkpoint(self.forward, *args, use_reentrant=False, **kwargs)
            return self.forward(*args, **kwargs)


def apply_activation_checkpointing(stages: Stages, cfg: Config) -> None:
    """Recompute blocks in the backward pass, or keep what they save in host memory, as the config says.

    Args:
        stages: From `split_pipeline`.
        cfg: The config, for `enable_activation_checkpointing` and `enable_activation_offloading`.
    """
    stages.record("apply_activation_checkpointing")
    offloader = Offloader(stages.mesh.device) if cfg.enable_activation_offloading else None
    if offloader and stages.mesh.device.type == "cpu":
        log.warning("%s, which frees no memory on CPU.", cfg.describe("enable_activation_offloading"))
    every = {False: 0, True: 1, "selective": 2}[cfg.enable_activation_checkpointing]
    for stage in stages:
        for index, block in enumerate(stage.blocks()):
            recompute = every > 0 and index % every == 0
            if recompute or offloader:
                block.forward = Checkpointed(block.forward, recompute, offloader)
        for encoder in stage.image_encoders() if every or offloader else ():
            encoder.forward = Checkpointed(encoder.forward, every > 0, offloader)
