"""Small pure functions that `compile` fuses.

Matrix products, attention and collectives stay outside them. So compiling takes seconds, is done once for all blocks
and lengths, and is the same under every layout and every change that a recipe makes to the model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.core.hardware import hardware

# A kernel is compiled for each width and type that it meets: the optimizer's meets one for each kind of matrix.
_RECOMPILE_LIMIT = 64


class Kernel:
    """A function of plain tensors, of which the first `varying` have a first dimension that changes between calls."""

    def __init__(self, function: Callable[..., Any], varying: int) -> None:
        self.function = function
        self.varying = varying
        self.compiled = False
        self.may_fail = False  # a failure to compile then warns, and the function runs as it is

    def __call__(self, *args: Any) -> Any:
        if not self.compiled or len(args[0]) < 2:  # torch would compile again for lengths 0 and 1
            return hardware().run_kernel(self.function, args, compiled=False)
        for tensor in args[: self.varying]:
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # dynamo's settings are the whole process's, so they change only during the call. Its `patch` is slow to enter.
        config = torch._dynamo.config
        before = config.suppress_errors, config.recompile_limit
        config.suppress_errors, config.recompile_limit = before[0] or self.may_fail, max(before[1], _RECOMPILE_LIMIT)
        try:
            return hardware().run_kernel(self.function, args, compiled=True)
        finally:
            config.suppress_errors, config.recompile_limit = before

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.function is other.function

    def __hash__(self) -> int:
        return hash(self.function)
