"""A causal convolution of each channel and then SiLU, over segments that continue their parents and no other."""

from typing import Any

import torch
from torch import Tensor, nn

from tuner.core.ops.kernels import Kernel
from tuner.models.delta_net.segment_tree import SegmentTree, Windows


class CausalConv(nn.Module):
    """It convolves all tokens as one sequence, and then redoes the few windows that cross the start of a segment."""

    acts_on_tp_share = True  # every rank has the whole weight, which is small, and uses its own heads' channels

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.convolve = Kernel(_convolve, varying=1)
        self.input_gradient = Kernel(_input_gradient, varying=1)
        self.taps_gradient = Kernel(_taps_gradient, varying=2)

    def forward(self, x: Tensor, weight: Tensor, tree: SegmentTree) -> Tensor:
        """From and to [tokens, channels]. `weight` is those channels' rows, [channels, width]."""
        return _CausalConv.apply(x, weight.T.contiguous(), tree.windows(weight.shape[1]), self)


def conv_step(x: Tensor, weight: Tensor, tails: Tensor, advances: Tensor | None = None) -> Tensor:
    """One token of each sequence. `tails` holds the inputs before it, [tokens, width - 1, channels], and moves on.

    With `advances`, [tokens], only the tails for which that is true move.
    """
    windows = torch.cat([tails, x[:, None]], dim=1)
    tails.copy_(windows[:, 1:] if advances is None else windows[:, 1:].where(advances[:, None, None], tails))
    return nn.functional.silu((windows * weight.T.float()).sum(1)).to(x.dtype)


def _convolve(x: Tensor, taps: Tensor) -> Tensor:
    """`taps` is [width, channels], and its last row multiplies the token itself."""
    y = x * taps[-1]
    for lag in range(1, len(taps)):
        y[lag:].addcmul_(x[:-lag], taps[-1 - lag])
    return y


def _input_gradient(d_y: Tensor, taps: Tensor) -> Tensor:
    d_x = d_y * taps[-1]
    for lag in range(1, len(taps)):
        d_x[:-lag].addcmul_(d_y[lag:], taps[-1 - lag])
    return d_x


def _taps_gradient(d_y: Tensor, x: Tensor, width: int) -> Tensor:
    earlier = [(d_y[lag:] * x[:-lag]).sum(0) for lag in reversed(range(1, width))]
    return torch.stack([*earlier, (d_y * x).sum(0)])


class _CausalConv(torch.autograd.Function):
    """It keeps only its input. Sums are in fp32, so that a token's result is the same wherever its segment starts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, windows: Windows, conv: CausalConv) -> Tensor:
        ctx.windows, ctx.conv = windows, conv
        ctx.save_for_backward(x, taps)
        return nn.functional.silu(_before_activation(x, taps.float(), windows, conv), inplace=True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, taps), windows = ctx.saved_tensors, ctx.windows
        taps = taps.float()
        d_y = torch.ops.aten.silu_backward(grad.float(), _before_activation(x, taps, windows, ctx.conv))
        d_crossing = d_y[windows.last, None] * windows.present  # [windows, width, channels]
        d_y.index_fill_(0, windows.last, 0)
        d_x, d_taps = ctx.conv.input_gradient(d_y, taps), None
        d_x.index_add_(0, windows.tokens.flatten(), (d_crossing * taps).flatten(0, 1))
        if ctx.needs_input_grad[1]:
            d_taps = ctx.conv.taps_gradient(d_y, x, len(taps)) + (d_crossing * x[windows.tokens]).sum(0)
        return d_x.to(x.dtype), d_taps, None, None


def _before_activation(x: Tensor, taps: Tensor, windows: Windows, conv: CausalConv) -> Tensor:
    y = conv.convolve(x, taps)
    y[windows.last] = (x[windows.tokens] * windows.present * taps).sum(1)
    return y
