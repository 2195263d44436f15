"""What a config means to a job that only generates. Nothing here imports torch."""

import logging
import os
import re
import shlex
from math import gcd

from tuner.config.changes import replaced
from tuner.config.schema import Config
from tuner.config.schema.generation import PROMPT_FILE_KEYS, PromptConfig
from tuner.config.tree import OVERRIDES
from tuner.errors import UserError

log = logging.getLogger("tuner")

_TASK_KEYS = ("tasks", "include_path", "num_fewshot", "apply_chat_template")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p")
# The keys that each kind of job would ignore. A training's config also serves `tune eval`, so it may have `eval`.
_NOT_READ = {
    "training": ("prompt", *_SAMPLING_KEYS, "limit", *_TASK_KEYS),
    "generate": _TASK_KEYS,
    "eval": ("prompt", *_TASK_KEYS),
    "eleuther_eval": ("prompt",),
}
_HINTS = {("training", "limit"): " To train on fewer rows, set dataset.split=train[:100] or max_steps."}
# No answer depends on these, and they tie a config to the number of processes that it trains on.
_TRAINING_LAYOUT = (
    *("data_parallel_shard_dim", "data_parallel_replicate_dim", "context_parallel_dim", "pipeline_parallel_dim"),
    *("pipeline_schedule", "sequence_parallel", "fsdp_cpu_offload", "gradient_accumulation_steps"),
)


def spelt_out(override: str) -> str:
    """`prompt=TEXT` is short for `prompt.user=TEXT`."""
    short = override.startswith("prompt=") and not re.match(
        r"prompt=(null$|None$|\{\s*(user|system|path|images):)", override
    )
    return override.replace("=", ".user=", 1) if short else override


def generating_recipe(cfg: Config) -> str | None:
    """The recipe that the config implies; None if that is a training."""
    if cfg.tasks:
        return "eleuther_eval"
    return "generate" if cfg.prompt else None


def for_generating(cfg: Config, world_size: int | None) -> Config:
    """The config without a training's layout, so that it generates on any number of processes."""
    for key in _TRAINING_LAYOUT:
        if cfg.origins.get(key) in OVERRIDES:
            log.warning(
                f"{key} is for training. To generate, tensor_parallel_dim splits a model, and the rest the rows."
            )
    cfg = replaced(cfg, {key: getattr(Config, key) for key in _TRAINING_LAYOUT})
    for key in ("tensor_parallel_dim", "expert_parallel_dim"):
        cfg = _fitted(cfg, key, world_size)
    return cfg


def _fitted(cfg: Config, key: str, world_size: int | None) -> Config:
    """With a degree that divides the processes, unless the command itself gave it."""
    degree, origin = getattr(cfg, key), cfg.origins.get(key)
    if world_size is None or world_size % degree == 0 or origin in OVERRIDES:
        return cfg
    fitting = gcd(degree, world_size)
    log.info(f"{cfg.describe(key)}; this job uses {fitting}. If the model does not fit, add --nproc_per_node {degree}.")
    return replaced(cfg, {key: fitting}, origin)


def refuse_unread_overrides(cfg: Config, job: str) -> None:
    """A file may serve several commands, but an override is surely meant for this job."""
    for key in _unread_keys(cfg, job):
        if cfg.origins.get(key) in OVERRIDES:
            raise UserError(f"{cfg.describe(key)}, which has no effect on {job}.\nRemove it.{_hint(cfg, job, key)}")


def check_generation_keys(cfg: Config, job: str) -> None:
    """`job` is `training`, `generate`, `eval` or `eleuther_eval`."""
    for key in _unread_keys(cfg, job):
        if cfg.recipe and cfg.recipe.trains is None:  # a user's recipe may do several jobs, or read the key itself
            log.info(f"{cfg.describe(key)}, which has no effect on {job} itself.")
        else:
            log.warning(f"{cfg.describe(key)}, which has no effect on {job}.{_hint(cfg, job, key)}")
    if job == "training" and cfg.grpo and cfg.max_new_tokens and "grpo.max_new_tokens" not in cfg.origins:
        log.warning(f"{cfg.describe('max_new_tokens')}, which is for tune eval. Rollouts take grpo.max_new_tokens.")
    if job == "training":
        return
    # These are no mistake in a training's config, or among overrides that are given to the training too.
    unread = ("compile", *(() if job == "eval" else ("eval.metric", "eval.scorer", "eval.turns")))
    for key in unread:
        if cfg.origins.get(key) in OVERRIDES:
            log.warning(f"{cfg.describe(key)}, which has no effect on {job}.")
    for key in ("top_k", "top_p"):
        if getattr(cfg, key) and not cfg.temperature:
            message = f"{cfg.describe(key)}, which has no effect while {cfg.describe('temperature')}."
            if cfg.origins.get(key) in OVERRIDES:
                raise UserError(f"{message}\nSet a temperature above 0, such as temperature=0.7, or remove {key}.")
            log.warning(message)
    if job == "generate":
        _check_prompt(cfg)


def _hint(cfg: Config, job: str, key: str) -> str:
    if cfg.grpo and key in _SAMPLING_KEYS:
        return f" Rollouts take grpo.{key}."
    return _HINTS.get((job, key), "")


def _unread_keys(cfg: Config, job: str) -> list[str]:
    return [key for key in _NOT_READ[job] if getattr(cfg, key)]


def _check_prompt(cfg: Config) -> None:
    prompt = cfg.prompt
    if prompt and prompt.path is not None and prompt.user is not None:
        raise UserError(f"{cfg.describe('prompt.path')}, but prompt.user is set too. Set one of them to null.")
    if prompt and prompt.path is not None and prompt.images:
        raise UserError(
            f"{cfg.describe('prompt.images')}, but a file's prompts bring their own, in a column. Remove it."
        )
    if prompt and prompt.user is not None and not prompt.user.strip():
        raise UserError("prompt.user is empty. Give it text, or set it to null for a chat in the terminal.")
    if prompt and prompt.path is not None:
        return
    if prompt and prompt.user and os.path.isfile(prompt.user):  # noqa: PTH113  (Path raises on a long text)
        override = shlex.quote(f"prompt.path={prompt.user}")
        log.warning(f"The prompt is the text {prompt.user}. For the prompts in that file: {override}")
    unset = PromptConfig()
    keys = [f"prompt.{key}" for key in PROMPT_FILE_KEYS if getattr(prompt or unset, key) != getattr(unset, key)]
    if cfg.limit:
        keys.append("limit")
    if keys:
        raise UserError(f"{cfg.describe(keys[0])}, but there is no file of prompts. Set prompt.path, or remove it.")
