"""What a config means to a job that only generates. Nothing here imports torch."""

import logging
import os
import re
from math import gcd

from tuner.config.layers import apply_override
from tuner.config.schema import Config
from tuner.config.schema.generation import PROMPT_FILE_KEYS, PromptConfig
from tuner.config.tree import OVERRIDE, Node
from tuner.errors import UserError

log = logging.getLogger("tuner")

NO_ROWS = "unused"  # stand in for the two keys that only a training must have
NO_OUTPUT = "runs/unnamed"
_TASK_KEYS = ("tasks", "include_path", "num_fewshot", "apply_chat_template")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p")
# The keys that each kind of job would ignore. A training's config also serves `tune eval`, so it may have `eval`.
_NOT_READ = {
    "training": ("prompt", *_SAMPLING_KEYS, "limit", *_TASK_KEYS),
    "generate": _TASK_KEYS,
    "eval": ("prompt", *_TASK_KEYS),
    "eleuther_eval": ("prompt",),
}
# No answer depends on these, and they tie a config to the number of processes that it trains on.
_TRAINING_LAYOUT = (
    *("data_parallel_shard_dim", "data_parallel_replicate_dim", "context_parallel_dim", "pipeline_parallel_dim"),
    *("pipeline_schedule", "sequence_parallel", "fsdp_cpu_offload", "gradient_accumulation_steps"),
)


def spelt_out(override: str) -> str:
    """`prompt=TEXT` is short for `prompt.user=TEXT`."""
    short = override.startswith("prompt=") and not re.match(r"prompt=(null$|None$|\{\s*(user|system|path):)", override)
    return override.replace("=", ".user=", 1) if short else override


def implied_recipe(tree: Node) -> str | None:
    """None for a config that implies a training."""
    recipes = {"tasks": "eleuther_eval", "prompt": "generate"}
    return next((name for key, name in recipes.items() if key in tree.value and tree.value[key].value), None)


def fit_for_generating(tree: Node, world_size: int | None) -> None:
    """Let a training's config generate on any number of processes, and let a config do without rows or a folder."""
    keys = tree.value
    rows = keys["dataset"].value if "dataset" in keys else None
    if not rows or (isinstance(rows, dict) and not rows.keys() & {"path", "_component_"}):
        apply_override(tree, f"dataset.path={NO_ROWS}")
    if "output_dir" not in keys:
        apply_override(tree, f"output_dir={NO_OUTPUT}")
    for key in _TRAINING_LAYOUT:
        if (node := keys.pop(key, None)) and node.origin == OVERRIDE:
            log.warning(
                f"{key} is for training. To generate, tensor_parallel_dim splits a model, and the rest the rows."
            )
    tp = keys.get("tensor_parallel_dim")
    if tp and world_size and tp.origin != OVERRIDE and type(tp.value) is int and tp.value > 1 and world_size % tp.value:
        degree = gcd(tp.value, world_size)
        log.info(
            f"tensor_parallel_dim is {tp.value} ({tp.origin}); this job uses {degree}. "
            f"If the model does not fit, add --nproc_per_node {tp.value}."
        )
        tp.value, tp.text = degree, str(degree)
        if degree == 1:
            keys.pop("tensor_parallel_plan", None)


def check_generation_keys(cfg: Config, job: str) -> None:
    """`job` is `training`, `generate`, `eval` or `eleuther_eval`."""
    for key in _NOT_READ[job]:
        if getattr(cfg, key):
            log.warning(f"{cfg.describe(key)}, which has no effect on {job}.")
    if job == "training":
        return
    # A training's config may have these, so only an override is surely meant for this job.
    unread = ("compile", *(() if job == "eval" else ("eval.metric", "eval.scorer", "eval.turns")))
    for key in unread:
        if cfg.origins.get(key) == OVERRIDE:
            log.warning(f"{cfg.describe(key)}, which has no effect on {job}.")
    for key in ("top_k", "top_p"):
        if getattr(cfg, key) and not cfg.temperature:
            log.warning(f"{cfg.describe(key)}, which has no effect while {cfg.describe('temperature')}.")
    if job == "generate":
        _check_prompt(cfg)


def _check_prompt(cfg: Config) -> None:
    prompt = cfg.prompt
    if prompt and prompt.path is not None and prompt.user is not None:
        raise UserError(f"{cfg.describe('prompt.path')}, but prompt.user is set too. Set one of them to null.")
    if prompt and prompt.user is not None and not prompt.user.strip():
        raise UserError("prompt.user is empty. Give it text, or set it to null for a chat in the terminal.")
    if prompt and prompt.path is not None:
        return
    if prompt and prompt.user and os.path.isfile(prompt.user):  # noqa: PTH113  (Path raises on a long text)
        log.warning(f"The prompt is the text {prompt.user}. For the prompts in that file: prompt.path={prompt.user}")
    unset = PromptConfig()
    of_a_file = [f"prompt.{key}" for key in PROMPT_FILE_KEYS if getattr(prompt or unset, key) != getattr(unset, key)]
    if keys := of_a_file + ["limit"] * bool(cfg.limit):
        raise UserError(f"{cfg.describe(keys[0])}, but there is no file of prompts. Set prompt.path, or remove it.")
