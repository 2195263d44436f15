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
    """Load and check a config, as `tune cat` does. It imports no torch.

    Args:
        config: A bundled name, a YAML file, a run's folder, a `Result` or a `Config`. It may be left out.
        *overrides: Strings as on the command line, such as `"optimizer.lr=1e-4"`.
        **settings: Keys with plain values, such as `lora={"rank": 8}`. They are applied last.

    Returns:
        The frozen config.

    Raises:
        UserError: A key is unknown, or a value or a combination is refused.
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
    """Finetune a model in a child process, as `tune run` does.

    The same call again continues a stopped run, and returns the result of a finished one without training.

    Args:
        config: As for `load_config`.
        *overrides: As for `load_config`.
        recipe: A bundled recipe's name, or your own file. Without it, the config implies one.
        nproc_per_node: The number of processes, or `"gpu"` for one on every GPU.
        **settings: As for `load_config`. `dataset`, `dataset_val` and `dataset_test` may also be a list of rows, a
            `datasets.Dataset` or a pandas DataFrame.

    Returns:
        The run's folder, exported model and metrics.

    Raises:
        UserError: The input was refused.
        RunError: The run failed, crashed or hung.
        KeyboardInterrupt: You interrupted the call. The run saves first, unless you interrupt three times.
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
    """Score generated answers on the held-out rows, as `tune eval` does.

    Args:
        config: Usually the `Result` of `train`, or a run's folder.
        *overrides: As for `load_config`.
        models: The models to score, as `--model` names them. The default is `base` and `final`.
        nproc_per_node: The number of processes, or `"gpu"` for one on every GPU.
        **settings: As for `load_config`.

    Returns:
        What `tune eval --json` prints: a dict of scores for each model.

    Raises:
        UserError: The input was refused.
        RunError: The job failed.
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
    """Answer prompts, as `tune run generate` does. Each call loads the model, so pass all the prompts to one.

    Args:
        config: As for `load_config`. A finished run stands for its exported model.
        *overrides: As for `load_config`.
        prompts: A list of texts, lists of messages or `Prompt`s. The last two may have images.
        nproc_per_node: The number of processes, or `"gpu"` for one on every GPU.
        **settings: As for `load_config`. In place of `prompts`, `prompt="..."` gives one prompt, and
            `prompt={"path": ...}` a file of them.

    Returns:
        An answer to each prompt, in order.

    Raises:
        UserError: The input was refused.
        RunError: The job failed.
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
        images = {"images": prompt.images} if getattr(prompt, "images", None) else {}
        return {"messages": list(prompt.messages), "tools": list(prompt.tools), **images}
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(message, Mapping) for message in prompt):
        return {"messages": [dict(message) for message in prompt]}
    raise UserError(f"prompts[{index}] is neither a text, nor a list of messages, nor a tuner.Prompt.")
