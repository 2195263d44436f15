"""The steps of the recipe `eleuther_eval`. lm-eval is an extra, so it is imported where it is used."""

import importlib.util
import json
import logging
from itertools import count
from pathlib import Path
from typing import Any

from tuner.config.generation_keys import check_generation_keys
from tuner.config.schema import Config
from tuner.core import atomic_files, ranks
from tuner.core.terminal import print_table, printable
from tuner.errors import UserError, did_you_mean, how_to_install
from tuner.evaluation.lm_eval_settings import task_settings
from tuner.evaluation.results import check_place
from tuner.generation.generator import Generator, configured_system_prompt
from tuner.inference.generator_source import GeneratorSource
from tuner.run.output.run_folder import RunFolder

log = logging.getLogger("tuner")


def load_tasks(cfg: Config, source: GeneratorSource) -> list[Any]:
    """Load the lm-eval tasks that `cfg.tasks` names, and fetch their rows. Call it on every rank.

    Args:
        cfg: The config.
        source: The model, from `find_generator`.

    Returns:
        lm-eval's tasks and groups, for `score_tasks`.

    Raises:
        UserError: `tasks` is not set, or lm-eval is not installed.
    """
    check_generation_keys(cfg, "eleuther_eval")
    if not cfg.tasks:
        raise UserError("tasks is not set. Add lm-eval's names or task files, as in tasks=[hellaswag,my_task.yaml].")
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError(f"eleuther_eval needs lm-eval.\n{how_to_install('lm-eval')}.")
    if cfg.apply_chat_template:
        source.encoder.tokenizer.chat()  # refuses a model that has none
    if cfg.output_dir is not None:
        ranks.on_rank_zero(lambda: check_place(cfg, RunFolder(cfg.output_path), [source.source.folder]))
    return ranks.on_every_rank(lambda: _load(cfg))


def score_tasks(generator: Generator, tasks: list[Any], cfg: Config) -> None:
    """Run lm-eval's tasks and print the scores. Call it on every rank.

    If the config has an `output_dir`, all of lm-eval's results go into a new file in its folder `eval`.

    Args:
        generator: From `open_generator`.
        tasks: From `load_tasks`.
        cfg: The config, for `num_fewshot`, `limit` and `apply_chat_template`.
    """
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.tasks import TaskManager

    from tuner.evaluation.lm_eval_model import HarnessModel

    system = configured_system_prompt(cfg) or generator._found.system_prompt
    # Every rank makes the same requests, and the generator shares them out.
    results = simple_evaluate(
        HarnessModel(generator),
        tasks=tasks,
        task_manager=TaskManager(include_defaults=False),
        num_fewshot=cfg.num_fewshot,
        limit=cfg.limit,
        apply_chat_template=cfg.apply_chat_template,
        system_instruction=system if cfg.apply_chat_template else None,
        log_samples=False,
    )
    if ranks.rank() > 0 or not results:
        return
    _print(results["results"])
    if cfg.output_dir is not None:
        folder = RunFolder(cfg.output_path).evaluation
        names = ("lm_eval.json" if number == 1 else f"lm_eval_{number}.json" for number in count(1))
        path = next(folder / name for name in names if not (folder / name).exists())
        with atomic_files.writing(path):
            atomic_files.replace_file(
                path, json.dumps({"model": generator._found.name, **results}, indent=2, default=str).encode()
            )
        log.info(f"All of lm-eval's results are in {path}.")


def _load(cfg: Config) -> list[Any]:
    import datasets
    from lm_eval.tasks import TaskManager

    if ranks.rank() > 0:
        datasets.disable_progress_bars()
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
    if cfg.include_path and not Path(cfg.include_path).is_dir():
        raise UserError(f"{cfg.describe('include_path')}, which is not a folder. Name a task's own file in tasks.")
    names = [name.strip() for given in cfg.tasks for name in ([given] if Path(given).is_file() else given.split(","))]

    def missing(manager: Any) -> list[str]:
        return [name for name in names if name not in manager.all_tasks and not Path(name).is_file()]

    if lost := next((name for name in names if name.endswith((".yaml", ".yml")) and not Path(name).is_file()), None):
        raise UserError(f"{cfg.describe('tasks')}, but there is no file {lost}.")
    manager = TaskManager(include_path=cfg.include_path, include_defaults=False)
    if missing(manager) or any(_names_others(manager, name) for name in names):
        manager = TaskManager(include_path=cfg.include_path)  # reads thousands of files
    if unknown := missing(manager):
        hint = did_you_mean(unknown[0], manager.all_tasks)
        raise UserError(f"{cfg.describe('tasks')}, but {unknown[0]} is neither a task of lm-eval nor a file.{hint}")
    try:
        loaded = manager.load(names)
    except Exception as error:  # a task is a program, and fetches its rows
        cause = printable(" ".join(f"{type(error).__name__}: {error}".split()))
        raise UserError(
            f"{cfg.describe('tasks')}, which lm-eval cannot load ({cause}).\n"
            "Check the task's file, and that its data set can be reached."
        ) from None
    if unsafe := [name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
        raise UserError(f"The task {unsafe[0]} runs the code that a model writes, and tune never does. Remove it.")
    for name, task in loaded["tasks"].items():
        if task.OUTPUT_TYPE == "generate_until":
            task_settings(task.config.generation_kwargs or {}, cfg, name)  # refuses before a weight is read
    members = {name for group in loaded["groups"].values() for name in group.child_names}
    return [each for name, each in (loaded["groups"] | loaded["tasks"]).items() if name not in members]


def _names_others(manager: Any, name: str) -> bool:
    """A group of the user's may list lm-eval's own tasks."""
    return name in manager.all_groups or (Path(name).is_file() and b"\ngroup:" in b"\n" + Path(name).read_bytes())


def _print(results: dict[str, dict[str, Any]]) -> None:
    rows = []
    for task, scores in results.items():
        for key, value in scores.items():
            metric, comma, kind = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                numbers = [value, scores.get(f"{metric}_stderr,{kind}", "")]
                shown = [f"{each:.4f}" if isinstance(each, float) else str(each) for each in numbers]
                rows.append([task, metric, kind, *shown])
    print_table(["task", "metric", "filter", "value", "standard error"], rows)
