"""From gradients to new weights: once the backward pass is over, or one parameter at a time inside it."""

import logging
import math
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from tuner.core import ranks
from tuner.core.params import Shard
from tuner.core.stage import Stages
from tuner.errors import RunError
from tuner.parallel.gradients import complete_gradients, local_gradients, partial_norms, total_norm

log = logging.getLogger("tuner")


class Update:
    def __init__(self, stages: Stages, optimizer: Optimizer, clip_norm: float | None) -> None:
        self._stages = stages
        self._optimizer = optimizer
        self._clip_norm = clip_norm

    def before_last_backward(self, own_loss: Tensor, micro_batches: int) -> None:
        """The step's last forward pass is done."""

    @torch.no_grad()
    def after_backward(self) -> None:
        complete_gradients(self._stages.shards, self._stages.mesh.device)

    @torch.no_grad()
    def finish(self, loss_is_finite: bool) -> float:
        """Returns the gradient's norm. Unless that and the loss are finite, the weights stay as they are."""
        shards = self._stages.shards
        norm = total_norm(partial_norms(shards))
        if loss_is_finite and math.isfinite(norm):
            if self._clip_norm is not None and norm > self._clip_norm and (gradients := local_gradients(shards)):
                torch._foreach_mul_(gradients, self._clip_norm / (norm + 1e-6))
            self._optimizer.step()
        for shard in shards:
            shard.parameter.grad = None
        return norm


class UpdateInBackward(Update):
    """Only one block's gradients exist at a time. The price: a bad gradient is seen only once it has been applied."""

    def __init__(self, stages: Stages, optimizer: Optimizer, clip_norm: float | None) -> None:
        super().__init__(stages, optimizer, clip_norm)
        self._groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
        self._norms: list[Tensor] = []
        self._armed = self._stepping = self._warned = False
        for shard in stages.shards:
            if shard.parameter.requires_grad:
                shard.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, shard))

    def before_last_backward(self, own_loss: Tensor, micro_batches: int) -> None:
        if micro_batches > 1 and not self._warned:
            self._warned = True
            log.warning(
                "A step has %d micro-batches, so optimizer_in_bwd keeps every gradient and saves no memory. "
                "Unset batch_size and micro_batch_tokens, or lower global_batch_size.",
                micro_batches,
            )
        self._stepping = all(ranks.from_all_ranks(bool(own_loss.isfinite())))
        self._armed = True

    def after_backward(self) -> None:
        for shard in self._stages.shards:  # a gradient that was added to in place calls no hook
            self._on_gradient(shard, shard.parameter)
        self._armed = False

    def finish(self, loss_is_finite: bool) -> float:
        norm, self._norms = total_norm(self._norms), []
        if self._stepping and not math.isfinite(norm):
            raise RunError(
                "a gradient was not finite, and with optimizer_in_bwd it has already reached the weights, so the run "
                "ends without saving.\nLower optimizer.lr, or set optimizer_in_bwd=false to skip such steps."
            )
        return norm

    @torch.no_grad()
    def _on_gradient(self, shard: Shard, parameter: Tensor) -> None:
        if not self._armed or parameter.grad is None:
            return
        if self._stages.offloaded and self._stages.mesh.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # the gradient may still be on its way to the host
        complete_gradients([shard], self._stages.mesh.device)
        self._norms += partial_norms([shard])
        if self._stepping:
            groups = self._optimizer.param_groups
            self._optimizer.param_groups = [self._groups[parameter] | {"params": [parameter]}]
            try:
                self._optimizer.step()
            finally:
                self._optimizer.param_groups = groups
        parameter.grad = None
