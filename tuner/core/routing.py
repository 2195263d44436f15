"""What routers report during a training step, and how the balancing loss reaches them."""

from typing import Any

import torch
from torch import Tensor

from tuner.core.seam import Seam


class RoutingLog:
    """One rank's sums over one step. Routers are numbered in the order of their layers."""

    def __init__(self, routers: int, num_experts: int, device: torch.device, costs: Tensor | None, coef: float) -> None:
        """`costs`, [experts], is what a token adds to the balancing loss for each unit of an expert's probability."""
        self.counts = torch.zeros(routers, num_experts, dtype=torch.int64, device=device)  # how often each was chosen
        self.aux_loss = torch.zeros((), dtype=torch.float64, device=device)
        self.selection_biases: dict[int, Tensor] = {}  # of this rank's routers, where they have one
        self._costs, self._coef = costs, coef

    @property
    def has_aux_loss(self) -> bool:
        return self._costs is not None

    def count(self, router: int, chosen: Tensor, uses: Tensor, selection_bias: Tensor | None) -> None:
        """`chosen` is [tokens, top_k], and `uses`, [tokens], says for how many rows each token stands."""
        self.counts[router].index_add_(0, chosen.flatten(), uses[:, None].expand_as(chosen).flatten())
        if selection_bias is not None:
            self.selection_biases[router] = selection_bias

    def with_aux_loss(self, weights: Tensor, probabilities: Tensor, uses: Tensor, *, first_time: bool) -> Tensor:
        """`weights` as they are, but the backward pass through them also trains this router's balancing loss.

        So the loss needs no way to the last pipeline stage. `probabilities` is [tokens, experts].
        """
        assert self._costs is not None
        loss = uses.float() @ (probabilities @ self._costs)
        if first_time:
            self.aux_loss += loss.detach()
        return _WithLoss.apply(weights, loss, self._coef)


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, coef: float) -> Tensor:
        ctx.coef = coef
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        return grad, grad.new_full((), ctx.coef, dtype=torch.float32), None


class RouteObserver:
    """Sees every choice of experts, and may put another in its place. `tune verify` settles near-ties that way."""

    def choice(self, router: int, scores: Tensor, chosen: Tensor) -> Tensor:
        """`scores`, [tokens, experts], are those by which the router has `chosen`, [tokens, top_k]."""
        return chosen


ROUTE_OBSERVER = Seam(RouteObserver())
