"""Small pure functions that `compile` fuses.

Matrix products, attention and collectives stay outside them. So compiling takes seconds, is done once for all blocks
and lengths, and is the same under every layout and every change that a recipe makes to the model.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


class Kernel:
    """A function of plain tensors, of which the first `varying` have a first dimension that changes between calls."""

    def __init__(self, function: Callable[..., Any], varying: int) -> None:
        self.function = function
        self.varying = varying
        self.compiled = False

    def __call__(self, *args: Any) -> Any:
        if not self.compiled or len(args[0]) < 2:  # torch would compile again for lengths 0 and 1
            return self.function(*args)
        for tensor in args[: self.varying]:
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return _compiled(self.function)(*args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.function is other.function

    def __hash__(self) -> int:
        return hash(self.function)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # A kernel is compiled for each width and type that it meets: the optimizer's meets one for each kind of matrix.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(function, dynamic=False)
