"""The router of a mixture of experts: which experts a token goes to, and with which weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.collectives import own_rows
from tuner.core.ops.linear import Projection
from tuner.core.routing import ROUTE_OBSERVER


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """A softmax over the chosen experts' logits is `softmax` with `renormalize`."""

    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # a sigmoid router also multiplies in fp32
    renormalize: bool = True  # the weights of a token's experts sum to 1, before `scale`
    scale: float = 1.0
    bias: bool = False  # of the logits
    selection_bias: bool = False  # a stored buffer that moves the choice of experts, and not their weights
    num_groups: int = 1  # a token chooses only within its `top_groups` best groups of consecutive experts
    top_groups: int = 1
    aux_loss_coef: float = 0.0  # what config.json asks for

    def check(self, refuse: Callable[[str], Exception]) -> None:
        group_size, left_over = divmod(self.num_experts, self.num_groups)
        if left_over or self.top_groups > self.num_groups or (self.num_groups > 1 and group_size < 2):
            raise refuse(
                f"chooses {self.top_groups} of {self.num_groups} equal groups of two or more experts, which its "
                f"{self.num_experts} experts do not allow. Restore the model's own"
            )
        if self.top_k > group_size * self.top_groups:
            raise refuse(
                f"sends each token to {self.top_k} experts, and has {group_size * self.top_groups} to choose from. "
                "Restore the model's own"
            )


class Router(Projection):
    """As a projection it gives the logits. Every TP rank holds all of it."""

    e_score_correction_bias: Tensor | None

    def __init__(self, hidden_size: int, spec: RouterSpec, *, is_bare_weight: bool = True) -> None:
        super().__init__(hidden_size, spec.num_experts, style="replicate", bias=spec.bias)
        self.spec = spec
        self.is_bare_weight = is_bare_weight
        self.register_buffer("e_score_correction_bias", torch.empty(spec.num_experts) if spec.selection_bias else None)
        self._number = 0

    def route(self, x: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
        """From [tokens, hidden size] to each token's experts and their fp32 weights, both [tokens, top_k]."""
        spec = self.spec
        if spec.scoring == "sigmoid":
            scores = self._fp32_logits(x, inputs).sigmoid()
        else:
            scores = self(x, inputs).float().softmax(-1)
        chosen = self._choose(scores.detach())
        weights = scores.gather(1, chosen)
        if spec.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if spec.scale != 1:
            weights = weights * spec.scale
        return chosen, self._logged(weights, chosen, scores, inputs)

    def _fp32_logits(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        if x.dtype == torch.float32:
            return self(x, inputs)
        logits = nn.functional.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        if self.adapter is None:
            return logits
        return logits + self.adapter(x, x.new_zeros(logits.shape), self, inputs)

    def _choose(self, scores: Tensor) -> Tensor:
        spec = self.spec
        if self.e_score_correction_bias is not None:
            scores = scores + self.e_score_correction_bias
        allowed = scores
        if spec.top_groups < spec.num_groups:  # a group counts as its two best experts
            grouped = scores.unflatten(1, (spec.num_groups, -1))
            best = grouped.topk(2).values.sum(-1).topk(spec.top_groups).indices
            left_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
            allowed = grouped.masked_fill(left_out[..., None], -torch.inf).flatten(1)
        return ROUTE_OBSERVER.current.choice(self._number, scores, allowed.topk(spec.top_k).indices)

    def _logged(self, weights: Tensor, chosen: Tensor, scores: Tensor, inputs: ModelInputs) -> Tensor:
        log = inputs.context.routing
        if log is None or inputs.token_uses is None:
            return weights
        uses = own_rows(inputs.token_uses, inputs.sequence_parallel)
        first_time = (Router, self._number) not in inputs.shared  # activation checkpointing comes here twice
        inputs.shared[Router, self._number] = True
        if first_time:
            log.count(self._number, chosen, uses, self.e_score_correction_bias)
        if not log.has_aux_loss:
            return weights
        probabilities = scores if self.spec.scoring == "softmax" else scores / (scores.sum(-1, keepdim=True) + 1e-20)
        return log.with_aux_loss(weights, probabilities, uses, first_time=first_time)


def number_routers(model: nn.Module) -> None:
    """Tell each router of a whole model its place among them."""
    for number, router in enumerate(module for module in model.modules() if isinstance(module, Router)):
        router._number = number
