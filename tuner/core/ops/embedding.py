"""The token embedding, which TP splits by ranges of the vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.ops.linear import Splittable
from tuner.core.ops.products import gradient_so_far, laid_out_like
from tuner.core.params import local


class Embedding(Splittable):
    """Token embeddings. Under the `vocab` style each rank holds a range of the vocabulary."""

    def __init__(self, vocab_size: int, features: int) -> None:
        super().__init__("vocab", vocab_size, {"weight": 0})
        self.weight = nn.Parameter(torch.empty(vocab_size, features))

    def forward(self, tokens: Tensor) -> Tensor:
        """From ids, [tokens], to [tokens, features]; under sequence parallelism, to this rank's share of the tokens."""
        own = range(self.first_index, self.first_index + len(local(self.weight.detach())))
        if self._tp.size == 1:
            x = self._look_up(tokens)
        else:
            elsewhere = (tokens < own.start) | (tokens >= own.stop)
            x = self._look_up((tokens - own.start).masked_fill(elsewhere, 0)).masked_fill(elsewhere[:, None], 0)
        return self.leave(x if self.adapter is None else self.adapter.in_lookup(x, tokens, own))

    def _look_up(self, index: Tensor) -> Tensor:
        # On CUDA a dense gradient costs little, and index_add_ would sum in bf16 in no fixed order.
        if hardware().is_cuda(index):
            return nn.functional.embedding(index, local(self.weight))
        return _Rows.apply(self.weight, index)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, index: Tensor) -> Tensor:
        ctx.weight, ctx.index = weight, index
        return local(weight).index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:  # type: ignore[override]
        if (so_far := gradient_so_far(ctx.weight)) is not None:
            so_far.index_add_(0, ctx.index, grad)
            return None, None
        return laid_out_like(ctx.weight, torch.zeros_like(local(ctx.weight)).index_add_(0, ctx.index, grad)), None
