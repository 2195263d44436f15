"""What a traced recipe meets in place of the world: other ranks, the model's files, the rows and the output folder."""

import gc
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any
from unittest.mock import patch

import torch

from tuner import _public
from tuner.assembly import build, model_transforms
from tuner.assembly.model_edits import unchanged_model
from tuner.config import Config
from tuner.config.layout import Layout
from tuner.core.architecture import Architecture
from tuner.core.stage import Provenance, Stage, Stages
from tuner.data import Data, Sampler
from tuner.objectives.dpo import REFERENCE
from tuner.rehearsal.job import Job
from tuner.rehearsal.plan.synthetic_data import fullest_data
from tuner.rehearsal.plan.torch_internals import real_tensors
from tuner.training import teacher
from tuner.training.engine import Engine

# Building a large model takes as long as tracing a few of its layers, and these are only read.
_models_to_check_against: dict[str, Stage] = {}
_tp_plans: dict[str, Mapping[str, str]] = {}


@contextmanager
def files_and_rows(job: Job) -> Iterator[None]:
    built: list[Provenance] = []
    teacher_stages = teacher.teacher_stages

    def data(cfg: Config, source: object) -> Data:
        return fullest_data(cfg, job.source.architecture, job.layout, job.row_tokens)

    def find_teacher(cfg: Config, data: Data, layout: Layout) -> teacher.TeacherSource:
        teacher.teacher_config(cfg)  # refuses a config that has none
        assert job.teacher is not None
        plan = teacher.check_teacher_plan(cfg, job.teacher.architecture, layout)
        width = min(job.teacher.architecture.vocab_size, data.vocab_size)
        return teacher.TeacherSource(**vars(job.teacher), tp_plan=plan, width=width)

    def on_meta(*args: Any) -> Stages:
        with real_tensors():  # the student is allocated by now, and a mesh's own tensors must be real
            return teacher_stages(*args)

    def model(provenance: Provenance) -> Stage:
        if not any(provenance is other for other in built):  # the first is the recipe's to change
            built.append(provenance)
            return unchanged_model(provenance)
        key = json.dumps(provenance.config)
        if key not in _models_to_check_against:
            _models_to_check_against[key] = unchanged_model(provenance)
        return _models_to_check_against[key]

    with (
        patch.multiple(
            _public,
            find_model=lambda *_, **__: job.source,
            check_tp_plan=_check_tp_plan,
            prepare_data=data,
            prepare_pairs=data,
            find_teacher=find_teacher,
            claim_output=lambda *_, **__: nullcontext(),
            compute_reference=_compute_reference,
        ),
        patch.multiple(build, unchanged_model=model, read_weights=_nothing, check_loaded=_nothing),
        patch.object(model_transforms, "_new_tokens", lambda *_: set()),  # a few rows, which the data would decide
        patch.multiple(teacher, teacher_stages=on_meta),
    ):
        yield


@contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextmanager
def no_collection() -> Iterator[None]:
    """A run can't count on the garbage collector to free a tensor in time, so a plan must not."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _check_tp_plan(cfg: Config, architecture: Architecture, layout: Layout) -> Mapping[str, str]:
    key = repr((cfg.tensor_parallel_plan, architecture, layout))
    if key not in _tp_plans:
        _tp_plans[key] = build.check_tp_plan(cfg, architecture, layout)
    return _tp_plans[key]


def _compute_reference(engine: Engine, sampler: Sampler, output: object) -> None:
    """Its forward passes need less than a step does."""
    engine.stages.record("compute_reference", before="Run")
    sampler.columns[REFERENCE] = lambda split, batch: torch.zeros(batch.sequence_count, dtype=torch.float64)


def _nothing(*args: object, **kwargs: object) -> None:
    pass
