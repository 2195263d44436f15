"""When to compile a model's kernels."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tuner.config.schema import Config
from tuner.core.hardware import hardware
from tuner.core.libraries import TESTED
from tuner.core.ops.kernels import Kernel
from tuner.core.stage import Stages
from tuner.errors import UserError

log = logging.getLogger("tuner")
_STEPS_THAT_REPAY_ON_CUDA = 50
_FLOPS_THAT_REPAY_ON_CPU = 4e13  # of a rank's. Compiling takes about 20 s, and saves a tenth of each step


def apply_compile(stages: Stages, cfg: Config) -> None:
    """Fuse the norms, rotations, activations and loss. They compile at first use, once for all blocks and lengths.

    Args:
        stages: From `split_pipeline`.
        cfg: The config, for `compile`. Under `auto`, a short run is not compiled.

    Raises:
        UserError: `compile` is true, and the machine lacks a compiler or Python's headers.
    """
    stages.record("apply_compile")
    if cfg.compile is True:
        if lacking := why_not_compile(stages.mesh.device):
            raise UserError(f"{cfg.describe('compile')}, but {lacking}, or set compile=false.")
        _compile(stages)
    elif hardware().kind(stages.mesh.device) == "cuda":  # from the config alone, so that `tune plan` knows it too
        _compile_if(stages, cfg, cfg.max_steps is None or cfg.max_steps >= _STEPS_THAT_REPAY_ON_CUDA)


def compile_for_length(stages: Stages, cfg: Config, step: int, flops: float) -> None:
    """On CPU, `auto` goes by the whole run's arithmetic, and lets the first step show its loss or its fault at once."""
    if "apply_compile" in stages.applied and stages.mesh.device.type == "cpu" and not stages.compiled and step > 1:
        _compile_if(stages, cfg, flops / stages.mesh.layout.world_size >= _FLOPS_THAT_REPAY_ON_CPU)


@contextmanager
def stable_variants(stages: Stages) -> Iterator[None]:
    """A block's recomputation must get the compiled variant that its forward pass got, and so save the same tensors.

    dynamo tries the most recently used variant first, which other micro-batches change in between. Inside, it tries the
    oldest first. The switch is private, and can't be read, so it goes back to torch's default.
    """
    switch = getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None) if stages.compiled else None
    if switch:
        switch(False)
    try:
        yield
    finally:
        if switch:
            switch(True)


def why_not_compile(device: torch.device) -> str | None:
    try:  # the private names that a Kernel uses
        _ = torch._dynamo.maybe_mark_dynamic, torch._dynamo.config.suppress_errors, torch._dynamo.config.recompile_limit
    except AttributeError as error:
        return f"tune can't compile with torch {torch.__version__}: {error}\nInstall torch=={TESTED['torch']}"
    return hardware().why_no_compiler(device)


def _compile_if(stages: Stages, cfg: Config, long_enough: bool) -> None:
    if cfg.compile != "auto" or not long_enough or stages.lacks_compiler:
        return
    if lacking := why_not_compile(stages.mesh.device):
        stages.lacks_compiler = True
        log.warning(f"This run would be faster compiled, but {lacking}, or set compile=false.")
    else:
        stages.compiling_may_fail = True
        _compile(stages)


def _compile(stages: Stages) -> None:
    log.info("Compiling: the next step takes longer.")
    stages.compiled = True
    for _, module in stages.named_modules():
        for owner in (module, getattr(module, "_format", None), *getattr(module, "_formats", {}).values()):
            for kernel in getattr(owner, "__dict__", {}).values():
                if isinstance(kernel, Kernel):
                    kernel.compiled, kernel.may_fail = True, stages.compiling_may_fail
