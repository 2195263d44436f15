"""Bringing each token to the experts that it chose, and their results back. No token is dropped."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.mesh import Axis


class Dispatch:
    """A row for each choice of an expert by a token, sorted by expert."""

    def __init__(self, chosen: Tensor, experts: range, num_experts: int) -> None:
        """`chosen` is [tokens, top_k], out of `num_experts`. Only the choices among `experts` get a row."""
        token_count, top_k = chosen.shape
        choices = chosen.flatten() - experts.start
        takes_all = experts.start == 0 and experts.stop >= num_experts
        if not takes_all:
            choices = choices.masked_fill(choices < 0, len(experts))  # they now sort behind the rows
        choices, order = choices.sort(stable=True)
        numbers = torch.arange(len(experts), device=chosen.device)
        self.ends = torch.searchsorted(choices, numbers, right=True, out_int32=True)  # [experts], of each one's rows
        self.rows = len(order)
        if not takes_all:
            balanced, most = len(order) * len(experts) // num_experts, token_count * min(top_k, len(experts))
            (self.rows,) = hardware().read_counts(self.ends[-1:], balanced=balanced, most=most)
        self.experts = choices[: self.rows]  # [rows], counted from the first of `experts`
        self.choices = order[: self.rows]  # [rows], indexes `chosen.flatten()`
        self.tokens = self.choices // top_k  # [rows]
        tokens, self._rows_by_token = self.tokens.sort(stable=True)
        self._token_starts = torch.searchsorted(tokens, torch.arange(token_count, device=chosen.device))

    @property
    def counts(self) -> Tensor:
        """[experts], how many rows each has."""
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    def to_rows(self, x: Tensor) -> Tensor:
        """From [tokens, features] to [rows, features]."""
        return _Adjoint.apply(x, self._gather, self._sum)

    def to_tokens(self, y: Tensor) -> Tensor:
        """From [rows, features] to each token's sum, [tokens, features]."""
        return _Adjoint.apply(y, self._sum, self._gather)

    def _gather(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.tokens)

    def _sum(self, y: Tensor) -> Tensor:
        """In a fixed order and in fp32, where CUDA's index_add would do neither."""
        if not len(y):
            return y.new_zeros(len(self._token_starts), y.shape[1])
        return nn.functional.embedding_bag(self._rows_by_token, y.detach(), self._token_starts, mode="sum")


class Exchange:
    """The all-to-all of one layer, among ranks that each hold `held` consecutive experts. Collective."""

    def __init__(self, dispatch: Dispatch, axis: Axis, held: int, most_from_a_rank: int) -> None:
        self._axis = axis
        sent = nn.functional.pad(dispatch.counts, (0, axis.size * held - len(dispatch.ends))).view(axis.size, held)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=axis.group)
        share = dispatch.rows // axis.size
        self._sent = hardware().read_counts(sent.sum(1), balanced=share, most=share)
        self._sent[-1] += dispatch.rows - sum(self._sent)  # a plan's shares leave a remainder
        self._received = hardware().read_counts(received.sum(1), balanced=share, most=most_from_a_rank)
        own_experts = torch.arange(held, device=sent.device).repeat(axis.size)
        # [received rows]: which of this rank's experts each is for
        self.experts = own_experts.repeat_interleave(received.flatten().long(), output_size=sum(self._received))

    def send(self, rows: Tensor) -> Tensor:
        """From this rank's rows to those of all ranks for this rank's experts."""
        return _Adjoint.apply(rows, self._out, self._back)

    def send_back(self, rows: Tensor) -> Tensor:
        return _Adjoint.apply(rows, self._back, self._out)

    def _out(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows, self._sent, self._received)

    def _back(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows, self._received, self._sent)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=self._axis.group)
        return result


class _Adjoint(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.transpose(grad), None, None
