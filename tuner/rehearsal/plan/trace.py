"""One rank of the user's recipe, on fake tensors and a fake process group.

The recipe's own calls assemble the model and run the engine. What touches the world is supplied through seams: the
hardware, the model's files and weights, the rows, the output folder and the run's loop.
"""

import gc
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from copy import deepcopy
from functools import partial
from typing import cast

from tuner.assembly.build import WEIGHT_LOADER
from tuner.config import Config
from tuner.config.schema.data import RowKind
from tuner.config.schema.training import ModelConfig
from tuner.core.devices import resolve_device
from tuner.core.hardware import HARDWARE
from tuner.core.logs import muted
from tuner.core.model_source import ModelSource
from tuner.data import Data
from tuner.data.preparation import ROW_READER
from tuner.errors import UserError
from tuner.models.hub import MODEL_FINDER
from tuner.models.vision.image_encoder import FEATURE_MAKER
from tuner.rehearsal.job import Job
from tuner.rehearsal.pictures import with_pictures
from tuner.rehearsal.plan.memory_tracker import HOST, RECEIVED, MemoryTracker
from tuner.rehearsal.plan.planned_hardware import WORKSPACES, TracedHardware
from tuner.rehearsal.plan.synthetic_data import fullest_data
from tuner.rehearsal.plan.torch_internals import NEEDS_VALUES, fake_process_group
from tuner.rehearsal.plan.trace_result import Trace
from tuner.rehearsal.plan.traced_run import WHOLE_GRADIENTS, StepTraced, TracedOutput, TracedRun
from tuner.rehearsal.plan.traced_tower import fullest_spans, traced_features
from tuner.rehearsal.plan.traced_weights import TracedWeights
from tuner.run.output.claim import OUTPUT_CLAIMER, Output
from tuner.run.run import RUN_CLASS


def trace(job: Job, pipeline_rank: int, blocks_kept: Callable[[int], int] | None) -> Trace:
    """`blocks_kept` says how many of a stage's blocks to trace. With None, all are, and every micro-batch."""
    device, result = resolve_device(job.cfg), Trace({})
    tracker = MemoryTracker(WORKSPACES[device])
    output = TracedOutput(tracker, result, every_micro_batch=blocks_kept is None)

    def find_model(model: ModelConfig, weights: bool) -> ModelSource:
        return job.teacher if job.teacher and model.path != job.cfg.model.path else job.source

    def read_rows(cfg: Config, source: ModelSource, row_kind: RowKind) -> Data:
        result.row_kind = row_kind
        data = fullest_data(cfg, job.source.architecture, job.layout, job.row_tokens, row_kind)
        return with_pictures(data, fullest_spans) if job.has_images else data

    with (
        quiet(),
        _no_collection(),
        fake_process_group(pipeline_rank * job.layout.world_size // job.layout.pp, job.layout.world_size),
        ExitStack() as recording,
        HARDWARE.supplied(TracedHardware(device, tracker, job.worst_routing)),
        MODEL_FINDER.supplied(find_model),
        WEIGHT_LOADER.supplied(TracedWeights(job, blocks_kept, tracker, result, recording)),
        ROW_READER.supplied(read_rows),
        FEATURE_MAKER.supplied(partial(traced_features, job.cfg)),
        OUTPUT_CLAIMER.supplied(lambda *_: cast(Output, output)),
        RUN_CLASS.supplied(TracedRun),
    ):
        _run_one_step(job)

    on_host = {HOST} if device == "cuda" else set()
    if device == "cuda" and job.cfg.fsdp_cpu_offload:
        on_host |= {"weights", "gradients", "optimizer"}
    result.peaks, result.host_bytes = tracker.peaks(frozenset(on_host))
    for parts in result.peaks.values():
        parts["gradients"] += parts.pop(WHOLE_GRADIENTS, 0)
        # A pipeline has a buffer for each micro-batch of the step, traced or not.
        parts["communication"] += round(parts.pop(RECEIVED, 0) * result.micro_batches / result.traced_micro_batches)
    return result


def _run_one_step(job: Job) -> None:
    try:
        job.run_recipe(deepcopy(job.cfg))
    except StepTraced:
        return
    except NEEDS_VALUES as error:
        raise UserError(
            f"The model or the recipe calls {error.func}, whose result depends on values that a plan does not "
            "have.\nMeasure it instead, with `tune run --smoke`."
        ) from None
    raise UserError("The recipe never goes through tuner.Run's steps(), so there is no step to plan.")


@contextmanager
def quiet() -> Iterator[None]:
    with muted(logging.CRITICAL), redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def _no_collection() -> Iterator[None]:
    """A run can't count on the garbage collector to free a tensor in time, so a plan must not."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
