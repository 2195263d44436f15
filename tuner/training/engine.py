"""One training step: forward, backward, update. The same code runs every layout."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from tuner.assembly.build import check_assembly
from tuner.assembly.flops import peak_flops
from tuner.config.objective_checks import refuse_teacher
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.batch import Batch
from tuner.core.head import Head, Score
from tuner.core.mesh import Mesh
from tuner.core.model_inputs import PassContext
from tuner.core.randomness import key_of
from tuner.core.routing import RoutingLog
from tuner.core.stage import Stages
from tuner.errors import UserError
from tuner.objectives.objective import Objective
from tuner.optim.lr_scheduler import lr_factor
from tuner.optim.optimizer_step import Update, UpdateInBackward
from tuner.parallel.executors import executor_for
from tuner.training.expert_balance import ExpertBalancer
from tuner.training.forward_pass import forward_only, inference, is_reporting_rank, with_dummy_batches
from tuner.training.step_observer import STEP_OBSERVER
from tuner.training.teacher import Teacher


class Engine:
    """Trains one step at a time, on any layout. Every rank makes the same calls, and gets the same numbers back.

    Args:
        stages: The stages, after `load_weights`.
        objective: The loss.
        optimizer: From `build_optimizer`.
        mesh: From `open_mesh`.
        cfg: The config.
        teacher: For distillation, from `load_teacher`.

    Raises:
        UserError: The config turns on a setting whose call the recipe has left out. The message names the call.
    """

    def __init__(
        self,
        stages: Stages,
        objective: Objective,
        optimizer: Optimizer,
        mesh: Mesh,
        cfg: Config,
        *,
        teacher: Teacher | None = None,
    ) -> None:
        ranks.on_every_rank(lambda: check_assembly(stages, optimizer, cfg))
        if teacher is None:
            refuse_teacher(cfg)
        self.stages = stages
        self.objective = objective
        self.optimizer = optimizer
        self.mesh = mesh
        self.teacher = teacher
        self.lr = cfg.optimizer.lr
        self.tokens = 0  # the last step's trained tokens, on all ranks
        self.input_tokens = 0
        self._flops = 0
        self._peak_flops = peak_flops(cfg, mesh)
        self.metrics: dict[str, float] = {}  # of the last step: what the objective named, and the experts' load
        self.held_out_metrics: dict[str, float] = {}  # likewise, in the last `evaluate`
        self.skipped = False  # the last step was not finite, and did not reach the weights
        self.balancer = ExpertBalancer(stages, cfg.moe) if stages.architecture.routings else None
        self._cfg = cfg
        self._observer = STEP_OBSERVER.current
        self._peak_lr = cfg.optimizer.lr
        self._peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        self._step_key = key_of(cfg.seed, 0)
        self._loss = 0.0
        self._executor = executor_for(stages, keep_weights=not cfg.fsdp_reshard_after_forward)
        self._update = (UpdateInBackward if cfg.optimizer_in_bwd else Update)(stages, optimizer, cfg.clip_grad_norm)

    def change_peak_lr(self, lr: float) -> None:
        """In place of `optimizer.lr`. A parameter group to which the recipe gave another rate keeps that."""
        self._peak_lrs = [lr if math.isclose(peak, self._peak_lr, rel_tol=1e-6) else peak for peak in self._peak_lrs]
        self._peak_lr = lr

    def begin_step(self, step: int, total_steps: int) -> None:
        """Set the learning rate and all randomness from the step's number alone."""
        factor = lr_factor(self._cfg.lr_scheduler, step, total_steps)
        self.lr = self._peak_lr * factor
        for group, peak in zip(self.optimizer.param_groups, self._peak_lrs, strict=True):
            if isinstance(group["lr"], Tensor):  # compiled optimizers keep it in one
                group["lr"].fill_(peak * factor)
            else:
                group["lr"] = peak * factor
        self._step_key = key_of(self._cfg.seed, step)
        torch.manual_seed(self._step_key)

    def forward_backward(self, micro_batches: Sequence[Batch]) -> float:
        """Clear the gradients, and compute those of one whole step.

        Args:
            micro_batches: This rank's share of the step, from `run.steps()`.

        Returns:
            The step's loss, over all ranks.

        Raises:
            UserError: The ranks of one TP, CP or pipeline group were given different rows.
        """
        self.optimizer.zero_grad()
        counts, batches = self._count(micro_batches)
        routing = self.balancer.begin_step(counts["token_uses"]) if self.balancer else None
        sums = self._sum_over_ranks(self._train(batches, 1 / (counts["divisor"] or 1), routing))
        self._update.after_backward()
        self.tokens, self.input_tokens, self._flops = counts["targets"], counts["inputs"], counts["flops"]
        self.metrics = {name: total / (counts["divisor"] or 1) for name, total in sums.items()}
        self._loss = self.metrics.pop("loss")
        if self.balancer:
            self.metrics |= self.balancer.step_metrics()
        return self._loss

    def update_weights(self) -> float:
        """Clip the gradients and step the optimizer. A step whose loss or gradient is not finite is skipped.

        Returns:
            The norm of the whole model's gradient, before clipping.
        """
        self._observer.before_update(self.stages, self.optimizer)
        norm = self._update.finish(loss_is_finite=math.isfinite(self._loss))
        self.skipped = not (math.isfinite(norm) and math.isfinite(self._loss))
        if self.balancer and not self.skipped:
            self.balancer.update()
        self._observer.after_update(tokens=self.tokens, loss=self._loss, grad_norm=norm)
        return norm

    def evaluate(self, rounds: Iterable[Sequence[Batch]]) -> float:
        """The mean loss over all ranks' batches, without dropout. Every rank brings as many rounds."""
        totals, count = {"loss": 0.0}, 0
        with inference(self.stages):
            for micro_batches in rounds:
                counts, batches = self._count(micro_batches)
                sums: dict[str, Tensor] = {}
                for named in forward_only(self.stages, batches, self._named_sums, self._with_teacher):
                    _accumulate(sums, named or {})
                _add(totals, self._sum_over_ranks(sums))
                count += counts["divisor"]
        self.held_out_metrics = {name: total / count if count else math.nan for name, total in totals.items()}
        loss = self.held_out_metrics.pop("loss")
        self._observer.after_evaluation(loss)
        return loss

    def utilisation(self, seconds: float) -> dict[str, float]:
        """Of the last step, for its line of metrics."""
        rate = self._flops / seconds / self.mesh.layout.world_size
        return {"tflops_per_gpu": rate / 1e12} | ({"mfu": rate / self._peak_flops} if self._peak_flops else {})

    def _count(self, micro_batches: Sequence[Batch]) -> tuple[Counter[str], list[Batch]]:
        """The counts of all ranks' micro-batches, and this rank's with the dummy ones that it needs."""
        mesh, reporting = self.mesh, is_reporting_rank(self.stages)
        own = Counter(
            divisor=sum(self.objective.count(batch) for batch in micro_batches),
            targets=sum(batch.target_count for batch in micro_batches),
            inputs=sum(len(batch.tokens) for batch in micro_batches),
            token_uses=sum(len(b.tokens) if b.token_uses is None else int(b.token_uses.sum()) for b in micro_batches),
            flops=sum(map(self.stages.flops.of, micro_batches)),
        )
        reports = ranks.from_all_ranks((mesh.dp_rank, reporting, own, [batch.row_ids for batch in micro_batches]))
        _check_same_rows([(dp_rank, rows) for dp_rank, _, _, rows in reports])
        counts = sum((counted for _, reports_it, counted, _ in reports if reports_it), Counter[str]())
        return counts, with_dummy_batches(micro_batches, self.stages, max(len(rows) for *_, rows in reports))

    def _train(self, batches: Sequence[Batch], scale: float, routing: RoutingLog | None) -> dict[str, Tensor]:
        """The forward and backward passes, with each loss multiplied by `scale`. Returns this rank's named sums."""
        sums: dict[str, Tensor] = {}

        def score(batch: Batch, head: Head) -> Tensor:
            named = self._named_sums(head, batch)
            _accumulate(sums, named)
            return named["loss"].float() * scale

        def scores_for(together: Sequence[Batch]) -> list[Score]:
            return [partial(score, batch) for batch in self._with_teacher(together)]

        def before_last_backward() -> None:
            self._update.before_last_backward(sums["loss"], len(batches))

        context = PassContext(step_key=self._step_key, loss_scale=scale, routing=routing)
        self._executor.run(batches, context, scores_for, before_last_backward)
        return sums

    def _with_teacher(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        return self.teacher.with_logits(batches) if self.teacher else batches

    def _named_sums(self, head: Head, batch: Batch) -> dict[str, Tensor]:
        """The objective's sums for one micro-batch. "loss" is among them."""
        # An objective need not cope with no targets; the head still gives every weight its zero gradient.
        result = self.objective.loss_sum(head, batch) if batch.target_count else head.nll_sum()
        loss, named = result if isinstance(result, tuple) else (result, {})
        return {**named, "loss": loss}

    def _sum_over_ranks(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        own = {name: total.item() for name, total in sums.items()} if is_reporting_rank(self.stages) else {}
        totals = {"loss": 0.0}
        for report in ranks.from_all_ranks(own):
            _add(totals, report)
        return totals


def _accumulate(sums: dict[str, Tensor], named: Mapping[str, Tensor]) -> None:
    """In fp64, and on the device, so that no micro-batch waits for its values."""
    for name, value in named.items():
        sums[name] = sums.get(name, 0.0) + torch.as_tensor(value).detach().double()


def _add(totals: dict[str, float], sums: dict[str, float]) -> None:
    for name, total in sums.items():
        totals[name] = totals.get(name, 0.0) + total


def _check_same_rows(reports: list[tuple[int, list[tuple[int, ...]]]]) -> None:
    first: dict[int, list[tuple[int, ...]]] = {}
    if any(first.setdefault(dp_rank, rows) != rows for dp_rank, rows in reports):
        raise UserError(
            "The ranks of one TP, CP or pipeline group were given different rows.\n"
            "Build the sampler with dp_rank=mesh.dp_rank and dp_size=mesh.dp_size, not the global rank and size."
        )
