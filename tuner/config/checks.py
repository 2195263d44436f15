"""Settings that are fine alone and not together."""

import logging
from collections.abc import Callable

from tuner.config.batches import check_step_size
from tuner.config.data_checks import check_data_keys, require_rows
from tuner.config.grpo_checks import check_grpo_training, warn_of_idle_clipping
from tuner.config.layout import check_layout
from tuner.config.objective_checks import check_kto_step
from tuner.config.run_checks import check_run_keys
from tuner.config.schema import Config
from tuner.config.schema.training import ScheduleConfig
from tuner.errors import UserError

log = logging.getLogger("tuner")

# A rule is a condition, the keys to describe with their values and origins, and a message with a {} for each.
Rule = tuple[Callable[[Config], bool], list[str], str]

REFUSED: list[Rule] = [
    (
        lambda cfg: cfg.tokenizer.format is not None and cfg.tokenizer.chat_template is not None,
        ["tokenizer.format", "tokenizer.chat_template"],
        "{} and {}, but each says how a conversation is written.\nSet one of them to null.",
    ),
    (
        lambda cfg: cfg.tokenizer.format is None and bool(cfg.tokenizer.role_tags),
        ["tokenizer.role_tags", "tokenizer.format"],
        "{}, but {}, so the chat template writes the turns.\nSet tokenizer.format, or tokenizer.role_tags=null.",
    ),
    (
        lambda cfg: (
            isinstance(tags := cfg.tokenizer.role_tags, dict) and bool(tags.keys() - {"system", "user", "assistant"})
        ),
        ["tokenizer.role_tags"],
        "{}, but its roles must be system, user or assistant.",
    ),
    (
        lambda cfg: cfg.lr_scheduler.name != "cosine" and cfg.lr_scheduler.cycles != ScheduleConfig.cycles,
        ["lr_scheduler.cycles", "lr_scheduler.name"],
        "{}, but {}, which has none.\nSet lr_scheduler.name=cosine, or remove lr_scheduler.cycles.",
    ),
    (
        lambda cfg: cfg.tensor_parallel_dim > 1 and not cfg.tensor_parallel_plan,
        ["tensor_parallel_dim", "tensor_parallel_plan"],
        "{}, but {}.\nSet tensor_parallel_plan=auto or give a plan, or set tensor_parallel_dim=1.",
    ),
    (
        lambda cfg: cfg.data_parallel_shard_dim == 0 or cfg.data_parallel_shard_dim < -1,
        ["data_parallel_shard_dim"],
        "{}.\nSet it to -1 to take the ranks left, to 1 for no sharding, or to a number of ranks.",
    ),
    (
        lambda cfg: cfg.optimizer_in_bwd and cfg.clip_grad_norm is not None,
        ["optimizer_in_bwd", "clip_grad_norm"],
        "{} and {}, but clipping needs every gradient before any weight changes.\n"
        "Set clip_grad_norm=null, or optimizer_in_bwd=false.",
    ),
    (
        lambda cfg: cfg.optimizer_in_bwd and cfg.pipeline_parallel_dim > 1,
        ["optimizer_in_bwd", "pipeline_parallel_dim"],
        "{} and {}, but a pipeline keeps every gradient until its last micro-batch.\nSet optimizer_in_bwd=false.",
    ),
    (
        lambda cfg: cfg.optimizer_in_bwd and (cfg.gradient_accumulation_steps or 1) > 1,
        ["optimizer_in_bwd", "gradient_accumulation_steps"],
        "{} and {}, but accumulating keeps every gradient.\n"
        "Set gradient_accumulation_steps=1, or optimizer_in_bwd=false.",
    ),
]

# These are harmless, and arise whenever a layout is scaled down by an override.
WITHOUT_EFFECT: list[Rule] = [
    (
        lambda cfg: cfg.pipeline_parallel_dim == 1 and cfg.pipeline_schedule != Config.pipeline_schedule,
        ["pipeline_schedule", "pipeline_parallel_dim"],
        "{}, which has no effect while {}.",
    ),
    (
        lambda cfg: cfg.tensor_parallel_dim == 1 and isinstance(cfg.tensor_parallel_plan, dict),
        ["tensor_parallel_plan", "tensor_parallel_dim"],
        "{}, which has no effect while {}.",
    ),
]


def check_combinations(cfg: Config) -> None:
    for applies, keys, message in REFUSED:
        if applies(cfg):
            raise UserError(message.format(*map(cfg.describe, keys)))
    check_data_keys(cfg)
    check_run_keys(cfg)
    warn_of_idle_clipping(cfg)
    for applies, keys, message in WITHOUT_EFFECT:
        if applies(cfg):
            log.warning(message.format(*map(cfg.describe, keys)))


def check_training(cfg: Config, world_size: int | None) -> None:
    """Refuse what only a training needs: rows, and a layout and batch that suit `world_size`, where that is known."""
    require_rows(cfg)
    check_grpo_training(cfg)
    dp_size = None if world_size is None else check_layout(cfg, world_size).dp_size
    check_step_size(cfg, dp_size)
    check_kto_step(cfg, dp_size)
