"""RMS normalisation."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.mesh import Axis
from tuner.core.ops.collectives import copy_to_group, reduce_from_group
from tuner.core.ops.kernels import Kernel


class NormSpec(NamedTuple):
    eps: float
    offset: float = 0.0  # added to the weight


def _rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    if not offset:
        return hardware().rms_norm(x, weight, eps)
    # In fp32: in bf16, adding the offset would round most of a small weight away.
    return hardware().rms_norm(x.float(), weight.float() + offset, eps).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, features: int, spec: NormSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(features))
        self.eps = spec.eps
        self.offset = spec.offset
        self.usual_values: dict[str, float] = {}  # by tensor, what a rehearsal's random model keeps close to
        self.normalize = Kernel(_rms_norm, varying=1)

    def forward(self, x: Tensor) -> Tensor:
        """From and to [tokens, features]."""
        return self.normalize(x, self.weight, self.eps, self.offset)


class HeadNorm(RMSNorm):
    """Normalises each head of [tokens, heads x head_dim] with the same weights."""

    acts_on_tp_share = True  # in a sharded block, each rank has its own heads' term of the gradient

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, len(self.weight))).view_as(x)


class AllHeadsNorm(RMSNorm):
    """Normalises the output of a colwise projection as a whole, across its heads and so across the TP ranks."""

    acts_on_tp_share = True  # every rank has the whole weight, and uses its own heads' part

    def forward(self, x: Tensor, tp: Axis = Axis()) -> Tensor:  # noqa: B008
        if tp.size == 1:
            return super().forward(x)
        squares = copy_to_group(reduce_from_group(x.float().square().sum(1, keepdim=True), tp), tp)
        padded = nn.functional.pad(self.weight.float() + self.offset, (0, tp.size * x.shape[1] - len(self.weight)))
        return (x * (squares / len(self.weight) + self.eps).rsqrt() * padded.chunk(tp.size)[tp.rank]).to(x.dtype)
