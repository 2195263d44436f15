"""Running a step's micro-batches through this rank's stages: one after another, or as a pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from tuner.core.batch import Batch
from tuner.core.head import Score
from tuner.core.model_inputs import ModelInputs, PassContext
from tuner.core.stage import Stage, Stages
from tuner.parallel.compilation import stable_variants
from tuner.parallel.context_parallel import make_inputs
from tuner.parallel.fsdp import prepare_backward
from tuner.parallel.mixed_precision import bf16_copies

ScoresFor = Callable[[Sequence[Batch]], Sequence[Score]]
"""Gives a `Score` for each of the micro-batches that are about to run together: one, or in a pipeline all."""


def executor_for(stages: Stages, keep_weights: bool = False) -> "PlainExecutor":
    """With `keep_weights`, FSDP's gathered weights last from one micro-batch's backward pass to the next."""
    kind = PipelineExecutor if stages.mesh.pp.size > 1 else PlainExecutor
    return kind(stages, keep_weights)


class PlainExecutor:
    """Each micro-batch's forward and backward pass in turn. Without grad mode, forward passes only."""

    def __init__(self, stages: Stages, keep_weights: bool) -> None:
        self._stages = stages
        self._keep_weights = keep_weights

    def micro_batch_count(self, wanted: int) -> int:
        """The nearest number that this executor can run."""
        return max(1, wanted)

    def run(
        self,
        batches: Sequence[Batch],
        context: PassContext,
        scores_for: ScoresFor,
        before_last_backward: Callable[[], None] | None = None,
    ) -> None:
        """A pipeline never calls `before_last_backward`: its stages reach that point at different times."""
        with bf16_copies(self._stages), stable_variants(self._stages):
            self._run(batches, context, scores_for, before_last_backward)

    def _run(
        self,
        batches: Sequence[Batch],
        context: PassContext,
        scores_for: ScoresFor,
        before_last_backward: Callable[[], None] | None,
    ) -> None:
        (stage,) = self._stages
        micro_batch_inputs = [make_inputs(batch, self._stages.mesh, context) for batch in batches]
        for inputs in micro_batch_inputs:
            loss = stage(None, inputs, score=scores_for([inputs.batch])[0])
            if torch.is_grad_enabled():
                last = inputs is micro_batch_inputs[-1]
                prepare_backward(stage, last, self._keep_weights)
                if last and before_last_backward:
                    before_last_backward()
                loss.backward()


class PipelineExecutor(PlainExecutor):
    """A schedule of torch.distributed.pipelining.

    Its stages fix their shapes and their number of micro-batches, so they are made anew for each step, around the
    same modules. Only what is sent between them is padded, to the step's longest micro-batch.
    """

    def micro_batch_count(self, wanted: int) -> int:
        layout = self._stages.mesh.layout
        count = max(wanted, layout.pp)
        while layout.pipeline_schedule == "interleaved_1f1b" and count % (count // layout.pp):
            count += 1  # it runs in equal rounds
        return count

    def _run(
        self,
        batches: Sequence[Batch],
        context: PassContext,
        scores_for: ScoresFor,
        before_last_backward: Callable[[], None] | None,
    ) -> None:
        from torch.distributed import pipelining  # slow to import

        mesh, training = self._stages.mesh, torch.is_grad_enabled()
        context = replace(context, holds_graph=mesh.layout.pipeline_schedule == "gpipe" and len(batches) > 1)
        micro_batch_inputs = [make_inputs(batch, mesh, context) for batch in batches]
        passes = list(zip(micro_batch_inputs, scores_for(batches), strict=True))
        rows = max(map(_rows, micro_batch_inputs))
        sequence_parallel = micro_batch_inputs[0].sequence_parallel.size

        def message(width: int) -> Tensor:
            return torch.empty(rows, width, dtype=mesh.compute_dtype, device=mesh.device, requires_grad=training)

        loss = torch.empty(1, device=mesh.device, requires_grad=training)
        unused = torch.zeros(len(batches), device=mesh.device)  # the schedule wants an input and a target to split
        stages = [
            pipelining.PipelineStage(
                _Padded(stage, passes, rows, self._keep_weights),
                stage.index,
                mesh.layout.stage_count,
                mesh.device,
                input_args=(unused[:1] if stage.is_first else message(stage.received_width(sequence_parallel)),),
                output_args=(loss if stage.is_last else message(stage.sent_width(sequence_parallel)),),
                group=mesh.pp.group,
            )
            for stage in self._stages
        ]
        options = {
            "n_microbatches": len(batches),
            "loss_fn": lambda output, _: output.sum(),
            "scale_grads": False,
        }
        schedule = {
            "gpipe": lambda: pipelining.ScheduleGPipe(stages[0], **options),  # type: ignore[arg-type]
            "1f1b": lambda: pipelining.Schedule1F1B(stages[0], **options),  # type: ignore[arg-type]
            "interleaved_1f1b": lambda: pipelining.ScheduleInterleaved1F1B(stages, **options),  # type: ignore[arg-type]
        }[mesh.layout.pipeline_schedule]()
        stage_input = (unused,) if self._stages[0].is_first else ()
        (schedule.step if training else schedule.eval)(*stage_input, target=unused, return_outputs=False)


class _Padded(nn.Module):
    """A stage with fixed shapes.

    It also hides FSDP from the schedule, which would keep the stage's weights and gradients whole for the step.
    """

    def __init__(
        self, stage: Stage, passes: Sequence[tuple[ModelInputs, Score]], rows: int, keep_weights: bool
    ) -> None:
        super().__init__()
        self._hidden_stage = (stage,)  # in a tuple, so that it is no child module
        self._waiting = list(passes)  # every schedule runs a stage's micro-batches in order
        self._rows = rows
        self._keep_weights = keep_weights

    def forward(self, received: Tensor) -> Tensor:
        (stage,), (inputs, score) = self._hidden_stage, self._waiting.pop(0)
        output = stage(None if stage.is_first else received[: _rows(inputs)], inputs, score=score)
        output = output.reshape(1) if stage.is_last else nn.functional.pad(output, (0, 0, 0, self._rows - len(output)))
        if torch.is_grad_enabled():
            last, keep_weights = not self._waiting, self._keep_weights
            output.requires_grad_()  # a frozen first stage is sent gradients like any other
            output.register_hook(lambda _: prepare_backward(stage, last, keep_weights))
        return output


def _rows(inputs: ModelInputs) -> int:
    return len(inputs.tokens) // inputs.sequence_parallel.size
