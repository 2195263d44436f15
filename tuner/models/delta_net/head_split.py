"""How ranks share a recurrent layer: each takes all the tokens of a few key heads, with the value heads they serve.

A tensor's columns come in parts, such as q, k and v, and each part has an equal run of columns for every key head.
Where the ranks do not divide the heads, the last ones get heads of zeros, whose outputs are zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from tuner.core.mesh import Axis
from tuner.core.ops.collectives import all_to_all


@dataclass(frozen=True)
class HeadSplit:
    heads: int
    tp: Axis
    cp: Axis

    @property
    def tp_heads(self) -> int:
        """How many a TP rank has. The ranks of its CP group share these."""
        return -(-self.heads // self.tp.size)

    @property
    def own_heads(self) -> int:
        return -(-self.tp_heads // self.cp.size)

    def own_rows(self, parameter: Tensor, widths: Sequence[int]) -> Tensor:
        """This rank's rows of a replicated parameter, whose parts have `widths` rows for each head."""
        if self.own_heads == self.heads and self.tp.rank == self.cp.rank == 0:
            return parameter
        first = self.tp.rank * self.tp_heads + self.cp.rank * self.own_heads
        own = torch.arange(first, first + self.own_heads, device=parameter.device).clamp(max=self.heads - 1)
        parts = parameter.split([self.heads * width for width in widths])
        return torch.cat([part.unflatten(0, (self.heads, -1))[own].flatten(0, 1) for part in parts])

    def regroup_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """From a TP rank's consecutive columns of a fused projection to its heads' columns of each part.

        The weight thereby stays one matrix, split like any other, for checkpoints, adapters and optimizers.
        """
        if self.tp.size == 1:
            return x
        ranks, own = range(self.tp.size), self.tp.rank
        sent = [self._columns(own, receiver, widths) for receiver in ranks]
        counts = [sum(map(len, self._columns(sender, own, widths))) for sender in ranks]
        order = torch.cat([torch.arange(r.start, r.start + len(r), device=x.device) for runs in sent for r in runs])
        received = all_to_all(x.T[order], [sum(map(len, runs)) for runs in sent], counts, self.tp).T
        real_heads = sum(counts) // sum(widths)
        parts = zip(received.split([real_heads * width for width in widths], dim=1), widths, strict=True)
        return torch.cat([_padded(part, self.tp_heads * width) for part, width in parts], dim=1)

    def gather_tokens(self, x: Tensor, widths: Sequence[int], order: Tensor) -> Tensor:
        """From a CP rank's tokens with its TP rank's heads, to all ranks' tokens in `order` with its own heads."""
        size = self.cp.size
        parts = zip(x.split([self.tp_heads * width for width in widths], dim=1), widths, strict=True)
        by_rank = [_padded(part, size * self.own_heads * width).unflatten(1, (size, -1)) for part, width in parts]
        sent = torch.cat([part.transpose(0, 1) for part in by_rank], dim=2).flatten(0, 1)
        return all_to_all(sent, [len(x)] * size, [len(x)] * size, self.cp)[order]

    def scatter_tokens(self, x: Tensor, order: Tensor) -> Tensor:
        """The way back, for a tensor of one part."""
        size, width = self.cp.size, x.shape[1] // self.own_heads
        counts = [len(x) // size] * size
        received = all_to_all(torch.empty_like(x).index_copy_(0, order, x), counts, counts, self.cp)
        return received.unflatten(0, (size, -1)).transpose(0, 1).flatten(1)[:, : self.tp_heads * width]

    def _columns(self, sender: int, receiver: int, widths: Sequence[int]) -> list[range]:
        """For each part, the sender's columns that belong to the receiver's heads."""
        share = self.tp_heads * sum(widths)
        first, stop = (min(self.heads, rank * self.tp_heads) for rank in (receiver, receiver + 1))
        offsets = accumulate((self.heads * width for width in widths), initial=-sender * share)
        return [
            range(max(0, offset + first * width), min(share, offset + stop * width))
            for offset, width in zip(offsets, widths, strict=False)
        ]


def _padded(x: Tensor, columns: int) -> Tensor:
    return x if x.shape[1] == columns else nn.functional.pad(x, (0, columns - x.shape[1]))
