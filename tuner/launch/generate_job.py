"""The job of `tuner.generate`. It is launched as a recipe is, and is its own `main`."""

from dataclasses import dataclass
from typing import Any

from tuner.config.schema import Config, Recipe
from tuner.errors import UserError
from tuner.launch.job_folder import return_to_caller


@dataclass(frozen=True, kw_only=True)
class Generation(Recipe):
    """Takes the call's prompts to each rank."""

    prompts: list[dict[str, Any]] | None  # None where the config has them


def main(cfg: Config) -> None:
    from tuner.core import ranks
    from tuner.inference.chat import prompts_from_rows, read_prompts
    from tuner.inference.generator_loader import open_generator
    from tuner.inference.generator_source import find_generator

    rows = getattr(cfg.recipe, "prompts", None)
    in_config = cfg.prompt is not None and (cfg.prompt.user is not None or cfg.prompt.path is not None)
    if rows is not None and in_config:
        raise UserError("Both prompts and prompt.user or prompt.path are given. Keep one.")
    if rows is not None and cfg.prompt is not None and cfg.prompt.images:
        raise UserError("Both prompts and prompt.images are given. Give each of the prompts its own images.")
    if rows is None and not in_config:
        raise UserError('There is nothing to answer. Add prompt="...", prompts=[...] or prompt={"path": ...}.')
    source = find_generator(cfg)
    prompts = read_prompts(cfg, source) if rows is None else prompts_from_rows(rows, cfg, source)
    with open_generator(source) as generator:
        answers = generator.answer(prompts)
    if ranks.rank() == 0:
        return_to_caller(answers)
