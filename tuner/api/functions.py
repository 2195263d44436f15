"""`tuner.train`, `tuner.evaluate`, `tuner.generate` and `tuner.load_config`."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.api.child_process import run_job
from tuner.api.result import Result
from tuner.api.settings import ConfigSource, read_settings
from tuner.config.keywords import as_successor_of
from tuner.config.loader import config_of
from tuner.config.schema import Config
from tuner.errors import UserError
from tuner.generation.answer import Answer
from tuner.launch import eval_job, generate_job
from tuner.launch.job_folder import JobRequest


def load_config(config: ConfigSource = None, *overrides: str, **settings: Any) -> Config:
    """Load and check a config, as `tune cat` does.

    `config` is a bundled name, a YAML file, a run's folder or a `Config`, and may be left out. `overrides` are strings
    such as `"optimizer.lr=1e-4"`. `settings` are keys with plain values, such as `lora={"rank": 8}`, and come last.
    """
    with read_settings(config, overrides, settings, needs_model=False) as given:
        cfg = config_of(given.tree)
    return as_successor_of(config, cfg) if isinstance(config, Config) else cfg


def train(
    config: ConfigSource = None,
    *overrides: str,
    recipe: str | os.PathLike[str] | None = None,
    nproc_per_node: int | str = 1,
    **settings: Any,
) -> Result:
    """Finetune a model, as `tune run` does. The settings are those of `load_config`.

    `dataset`, `dataset_val` and `dataset_test` may be rows in memory. A stopped run continues, and a finished one
    returns its result at once. An interrupt saves the run, and then raises `KeyboardInterrupt`.
    """
    started = time.time()
    with read_settings(config, overrides, settings, None if recipe is None else os.fspath(recipe)) as given:
        request = JobRequest(given.tree, _flags(nproc_per_node), given.recipe, started=started, must_train=True)
        run_job(request)
        return Result.read(given.output_dir)


def evaluate(
    config: ConfigSource = None,
    *overrides: str,
    models: Sequence[str | os.PathLike[str]] = (),
    nproc_per_node: int | str = 1,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Score generated answers on the held-out rows, and return what `tune eval --json` prints: a dict for each model.

    `config` is usually a `Result`, or a run's folder. `models` are those of `--model`: by default `base` and `final`.
    """
    names = [os.fspath(name) for name in ([models] if isinstance(models, str | os.PathLike) else models)]
    with read_settings(config, overrides, settings) as given:
        job = eval_job.evaluation_of([given.tree], models=names, output="return")
        return run_job(JobRequest(given.tree, _flags(nproc_per_node), job))


def generate(
    config: ConfigSource = None,
    *overrides: str,
    prompts: Sequence[Any] | None = None,
    nproc_per_node: int | str = 1,
    **settings: Any,
) -> list[Answer]:
    """Answer prompts, as `tune run generate` does, and return an `Answer` for each.

    Give `prompt="..."`, `prompt={"path": ...}`, or `prompts`: a list of texts, lists of messages or `Prompt`s. Each
    call loads the model, so pass all the prompts to one.
    """
    if isinstance(prompts, str):
        raise UserError('prompts is one text, but must be a list. Write prompts=["..."], or prompt="...".')
    asked = None if prompts is None else [_plain_prompt(each, index) for index, each in enumerate(prompts)]
    job = generate_job.Generation("generate", Path(generate_job.__file__), trains=False, prompts=asked)
    with read_settings(config, overrides, settings) as given:
        return run_job(JobRequest(given.tree, _flags(nproc_per_node), job))


def _flags(nproc_per_node: int | str) -> dict[str, str]:
    """One process needs no torchrun."""
    return {} if str(nproc_per_node) == "1" else {"nproc_per_node": str(nproc_per_node)}


def _plain_prompt(prompt: Any, index: int) -> dict[str, Any]:
    """As a row of a file of prompts."""
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]}
    if hasattr(prompt, "messages") and hasattr(prompt, "tools"):
        return {"messages": list(prompt.messages), "tools": list(prompt.tools)}
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(message, Mapping) for message in prompt):
        return {"messages": [dict(message) for message in prompt]}
    raise UserError(f"prompts[{index}] is neither a text, nor a list of messages, nor a tuner.Prompt.")
