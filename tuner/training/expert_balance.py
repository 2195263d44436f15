"""Keeping a model's experts evenly used: the balancing loss, the selection biases, and the metrics of their load.

The loss is transformers': experts x the sum over experts of (share of the tokens that choose it) x (mean probability),
both pooled over all layers. Its shares come from the whole previous step. That makes it a sum over this step's tokens,
which no layout or micro-batch changes. The first step takes the shares to be equal.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tuner.config.schema.training import MoEConfig
from tuner.core.routing import RoutingLog
from tuner.core.stage import Stages


class ExpertBalancer:
    """Every rank makes the same calls, and holds the counts of all layers."""

    def __init__(self, stages: Stages, moe: MoEConfig) -> None:
        routings, self._mesh = stages.architecture.routings, stages.mesh
        self._routers, self._num_experts, self._top_k = len(routings), routings[0].num_experts, routings[0].top_k
        self._coef = routings[0].aux_loss_coef if moe.aux_loss_coef is None else moe.aux_loss_coef
        self._bias_update_rate = moe.bias_update_rate
        self._previous_counts = torch.ones(self._num_experts, dtype=torch.int64, device=self._mesh.device)
        self._log: RoutingLog | None = None

    def begin_step(self, token_count: int) -> RoutingLog:
        """`token_count` is the whole step's, with a shared token counted for each sequence that has it."""
        costs = None
        if self._coef:
            shares = self._top_k * self._previous_counts.double() / self._previous_counts.sum()
            costs = (self._num_experts * shares / (self._routers * max(1, token_count))).float()
        self._log = RoutingLog(self._routers, self._num_experts, self._mesh.device, costs, self._coef)
        return self._log

    def step_metrics(self) -> dict[str, float]:
        """Sum the ranks' logs, after the last backward pass. A load is a multiple of an expert's even share."""
        log = self._log
        assert log is not None
        self._sum_over_ranks(log.counts)
        loads = self._num_experts * log.counts.double() / log.counts.sum(1, keepdim=True).clamp(min=1)
        metrics = {"max_expert_load": loads.max().item(), "min_expert_load": loads.min().item()}
        if not self._coef:
            return metrics
        self._sum_over_ranks(log.aux_loss)
        return {"aux_loss": log.aux_loss.item(), **metrics}

    def update(self) -> None:
        """After a step that reached the weights. Biases move by the rate towards an even load, and keep their mean."""
        if (log := self._log) is None:
            return
        self._log, counts = None, log.counts.sum(0)
        self._previous_counts = torch.where(counts.any(), counts, self._previous_counts)
        for router, bias in log.selection_biases.items() if self._bias_update_rate else ():
            direction = (log.counts[router].sum() - self._num_experts * log.counts[router]).sign().float()
            bias += self._bias_update_rate * (direction - direction.mean())

    def state(self) -> dict[str, Any]:
        """For a checkpoint's manifest."""
        return {"expert_counts": self._previous_counts.tolist()}

    def restore(self, manifest: Mapping[str, Any]) -> None:
        if counts := manifest.get("expert_counts"):  # a run that began through transformers has none
            self._previous_counts = torch.tensor(counts, device=self._mesh.device)

    def _sum_over_ranks(self, values: Tensor) -> None:
        mesh = self._mesh
        if mesh.tp.rank > 0 and not mesh.layout.sequence_parallel:  # the first TP rank has routed the same tokens
            values.zero_()
        if mesh.world.size > 1:
            dist.all_reduce(values, group=mesh.world.group)
