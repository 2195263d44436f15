"""`tune verify`: the user's recipe, on their layout and on one process, with a small model and generated rows."""

import inspect
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tuner.assembly.build import check_tp_plan
from tuner.config import Config
from tuner.config.batches import rows_per_step
from tuner.config.changes import replaced
from tuner.config.layout import Layout
from tuner.config.objective_checks import PairsWanted, implied_row_kind, with_pairs
from tuner.config.schema.data import DatasetConfig, HeldOutConfig
from tuner.config.schema.grpo import GRPOConfig
from tuner.config.schema.training import VisionConfig
from tuner.config.schema.transforms import QatConfig
from tuner.config.writer import dump, with_values
from tuner.core.architecture import Architecture
from tuner.errors import UserError
from tuner.models.families import architecture_of
from tuner.rehearsal.job import models_of
from tuner.rehearsal.pictures import implies_images
from tuner.rehearsal.settings import ONE_PROCESS, value_of
from tuner.rehearsal.verify import tiny_model
from tuner.rehearsal.verify.observer import LEAST_EPS, observe
from tuner.rehearsal.verify.routes import Routes
from tuner.rehearsal.verify.spawn import GroupJob, run_jobs
from tuner.rehearsal.verify.step_comparison import Check, compare

_ORIGIN = "set by tune verify"
_HELD_OUT_ROWS = 3
_MOST_OF_ROLLOUTS = {"group_size": 3, "max_new_tokens": 8, "iterations": 2}

_FIXED: dict[str, Any] = {
    # Only fp32 tells a fault from rounding.
    "dtype": "fp32",
    "compile": False,
    "enable_fp8_training": False,
    # It frees each gradient before that can be read.
    "optimizer_in_bwd": False,
    # Large enough that a wrong update shows in the next step's gradients.
    "optimizer.lr": 3e-3,
    "lr_scheduler.warmup_steps": None,
    "model.revision": None,
    "tokenizer.path": None,
    "tokenizer.chat_template": None,
    "tokenizer.format": None,
    "tokenizer.role_tags": None,
    # The pictures are random, and need no image processor.
    **{f"vision.{key}": getattr(VisionConfig(), key) for key in ("processor", "rows_together", "cache_gib")},
    "drop_last": False,  # the short step is the one that leaves ranks with no rows
    "tokenizer.max_seq_len": tiny_model.ROW_TOKENS,
    "micro_batch_tokens": tiny_model.ROW_TOKENS,
    # It would make the rows in a step depend on the layout.
    "gradient_accumulation_steps": None,
    "epochs": 1,
    "max_steps": None,
    "max_steps_per_epoch": None,
    "max_time": None,
    "early_stopping_patience": None,
    "step_timeout": "5m",
    "resume_from_checkpoint": "auto",
    "metric_logger": None,
    "sync_to": None,
    "profiler": None,
}


@dataclass(frozen=True)
class Verification:
    real: Architecture
    small: Architecture
    replaced: dict[str, tuple[Any, Any]]  # each key's own value, and the one used
    checks: list[Check]


def verify(
    run_recipe: Callable[[Config], None],
    cfg: Config,
    layout: Layout,
    layers: int | None,
    device: str = "cpu",
    images: bool = False,
) -> Verification:
    """The layout runs on `device`, and the one process on CPU.

    `run_recipe` must pickle. Nothing is written outside a scratch folder.
    """
    if device == "cuda":
        _require_gpus(layout.world_size)
    try:
        return _verify(run_recipe, cfg, layout, layers, device, images)
    except PairsWanted:  # no key says that a user's recipe trains on pairs, so it was given conversations
        return _verify(run_recipe, with_pairs(cfg), layout, layers, device, images)


def _require_gpus(processes: int) -> None:
    if (gpus := torch.cuda.device_count()) == 0:
        raise UserError(
            f"--device is cuda, but torch {torch.__version__} finds no GPU.\nLeave it out to verify on CPU."
        )
    if gpus < processes:
        raise UserError(
            f"--device cuda needs a GPU for each of the {processes} processes, and this machine has {gpus}.\n"
            "Verify fewer data-parallel ranks, or leave it out to verify on CPU."
        )


def _verify(
    run_recipe: Callable[[Config], None], cfg: Config, layout: Layout, layers: int | None, device: str, images: bool
) -> Verification:
    images = images or implies_images(cfg)
    source, teacher = models_of(cfg, images)
    plan = check_tp_plan(cfg, source.architecture, layout)
    needed = tiny_model.layers_needed(source, " ".join([*plan, dump(with_values(cfg))]))
    config = tiny_model.shrunk(source, layout, max(needed, layers or 0), images=images)
    small = replace(architecture_of(config, source.name), has_tower=images)
    # Enough for several micro-batches a rank, and to fill a pipeline.
    enough = layout.dp_size * max(4, 2 * layout.stage_count)
    rows = tiny_model.smallest_like(rows_per_step(cfg, layout.dp_size), enough, layout.dp_size)
    changes = _FIXED | _unquantised_optimizer(cfg) | _for_transforms(cfg, small) | _for_rollouts(cfg)
    changes |= {"global_batch_size": rows, "device": device}

    with tempfile.TemporaryDirectory(prefix="tune-verify-") as name:
        scratch = Path(name)
        tiny_model.write_model(config, scratch / "model", images=images)
        stand_ins = {"model.path": str(scratch / "model"), **_write_data(cfg, rows, scratch)}
        if teacher:
            needed = tiny_model.layers_needed(teacher, "")
            small_teacher = tiny_model.shrunk(teacher, layout, needed, small.vocab_size, images)
            tiny_model.write_model(small_teacher, scratch / "teacher", 1, images)
            stand_ins |= {"teacher.path": str(scratch / "teacher"), "teacher.revision": None}

        def job(
            title: str, processes: int, folder: Path, more: dict[str, Any], routes: Routes | None = None
        ) -> GroupJob:
            own = replaced(cfg, changes | stand_ins | more | {"output_dir": str(folder / "run")}, _ORIGIN)
            return GroupJob(title, processes, partial(observe, run_recipe, own, routes, images), folder, own.device)

        # With its rows apart, so that code which a shared prefix misleads shows on any layout.
        apart = ONE_PROCESS | {"share_prefixes": False, "device": "cpu"}
        alone = job("the run on one process", 1, scratch / "one", apart)
        on_layout = partial(job, f"the run as {layout}", layout.world_size, scratch / "layout", {})
        if small.routings or (teacher and teacher.architecture.routings):  # the second run needs the first's routes
            (expected,) = run_jobs([alone])
            (found,) = run_jobs([on_layout(expected.routes)])
        else:
            expected, found = run_jobs([alone, on_layout()])
    if not (expected.steps and all(step.gradients for step in expected.steps)):
        raise UserError(
            "The recipe never calls engine.update_weights() after engine.forward_backward(), which is where "
            "tune verify reads the gradients.\nMake both calls in each step, as full_finetune_distributed does."
        )
    shown: dict[str, tuple[Any, Any]]
    shown = {"model.path": (cfg.model.path, "a small random model"), "output_dir": (cfg.output_dir, "a scratch folder")}
    if cfg.teacher:
        shown["teacher.path"] = cfg.teacher.path, "a small random model"
    shown |= {key: ("set", "generated rows") for key in stand_ins if key.startswith("dataset")}
    shown |= {key: (value_of(cfg, key), value) for key, value in changes.items() if value_of(cfg, key) != value}
    if expected.replaced_eps is not None:
        shown["optimizer.eps"] = expected.replaced_eps, LEAST_EPS
    return Verification(source.architecture, small, shown, compare(expected, found, loss_cancels=bool(cfg.grpo)))


def _write_data(cfg: Config, rows: int, scratch: Path) -> dict[str, Any]:
    """Two whole steps, then a step of one row, which leaves ranks with none."""
    packed, pairs = any(section.packed for section in cfg.dataset), implied_row_kind(cfg) == "pair"
    labels = implied_row_kind(cfg) == "labelled"
    tiny_model.write_rows(scratch / "train.jsonl", 2 * rows + 1, packed=packed, pairs=pairs, labels=labels)
    train_on_input = any(section.train_on_input for section in cfg.dataset)
    training = DatasetConfig(
        path=str(scratch / "train.jsonl"),
        format="preference" if pairs else "messages",
        packed=packed,
        train_on_input=train_on_input,
    )
    sections: dict[str, Any] = {"dataset": [training]}
    for key in ("dataset_val", "dataset_test"):
        if getattr(cfg, key) is not None:
            tiny_model.write_rows(scratch / f"{key}.jsonl", _HELD_OUT_ROWS, pairs=pairs, labels=labels)
            sections[key] = HeldOutConfig(path=str(scratch / f"{key}.jsonl"))
    return sections


def _for_transforms(cfg: Config, small: Architecture) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if cfg.lora:
        changes["lora.adapter"] = None  # its shapes are the real model's
        if isinstance(cfg.lora.tokens, list):
            changes["lora.tokens"] = sorted({token % small.vocab_size for token in cfg.lora.tokens})
    if isinstance(cfg.qat, QatConfig):
        changes["qat.int8_activations"] = False  # an input's last bit would often change its code
    return changes


def _for_rollouts(cfg: Config) -> dict[str, Any]:
    """The user's rewards and tools could make nothing of random text. Few draws keep a near-tie among them unlikely."""
    if cfg.grpo is None:
        return {}
    changes: dict[str, Any] = {"grpo.tools": [], "grpo.max_turns": None, "grpo.reward_weights": None}
    changes["grpo.tool_timeout"] = GRPOConfig.tool_timeout
    changes |= {f"grpo.{key}": min(getattr(cfg.grpo, key), most) for key, most in _MOST_OF_ROLLOUTS.items()}
    if cfg.grpo.rewards:
        changes["grpo.rewards"] = [f"{tiny_model.__name__}.{tiny_model.arbitrary_reward.__name__}"]
    return changes


def _unquantised_optimizer(cfg: Config) -> dict[str, Any]:
    """Quantised state turns a difference in a gradient's last bit into a whole step of its code."""
    if not cfg.optimizer._component_.startswith(("torchao.", "bitsandbytes.")):
        return {}
    accepted = inspect.signature(torch.optim.AdamW).parameters
    arguments = {key: value for key, value in cfg.optimizer.arguments.items() if key in accepted}
    return {"optimizer._component_": "torch.optim.AdamW", "optimizer.arguments": arguments}
