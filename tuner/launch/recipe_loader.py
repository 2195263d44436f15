"""Finding and importing a recipe."""

import sys
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from tuner.compat.recipe_names import ALIASES, check_alias, our_recipe, refuse_torchtunes_code
from tuner.config import bundled
from tuner.config.checks import check_training
from tuner.config.components import import_user_module, see_working_folder
from tuner.config.generation_keys import for_generating, refuse_unread_overrides
from tuner.config.grpo_checks import refuse_grpo, with_prompts
from tuner.config.layout import check_layout
from tuner.config.objective_checks import refuse_pairs, refuse_teacher, require_teacher, with_pairs
from tuner.config.schema import Config, Recipe
from tuner.errors import UserError, did_you_mean

DEFAULT_RECIPE = "full_finetune_distributed"
_WITHOUT_TRAINING = ("generate", "eleuther_eval", "quantize")


def with_recipe(recipe: Recipe | str | None, cfg: Config) -> Config:
    """The config as that recipe receives it. None stands for the training that the config implies.

    A bundled recipe is known by its name, so a key that it would ignore is refused here. In any other recipe, each
    call refuses what it would ignore.
    """
    found = recipe if isinstance(recipe, Recipe) else find_recipe(recipe or training_recipe(cfg))
    cfg = replace(cfg, recipe=found)
    if not found.trains:
        return cfg
    if isinstance(recipe, str) and recipe in ALIASES:
        check_alias(recipe, cfg)
    if found.name == "grpo":
        refuse_pairs(cfg)
        return with_prompts(cfg)
    refuse_grpo(cfg)
    if found.name == "dpo":
        cfg = with_pairs(cfg)
    else:
        refuse_pairs(cfg)
    if found.name == "distill":
        require_teacher(cfg)
    else:
        refuse_teacher(cfg)
    return cfg


def training_recipe(cfg: Config) -> str:
    if cfg.grpo:
        return "grpo"
    if cfg.dpo:
        return "dpo"
    return "distill" if cfg.teacher else DEFAULT_RECIPE


def check_bundled_job(cfg: Config, world_size: int | None) -> None:
    """Refuse what a bundled recipe's calls would, without waiting for torch or torchrun."""
    assert cfg.recipe is not None
    if cfg.recipe.trains is None:
        return
    if cfg.recipe.trains:
        check_training(cfg, world_size)
        refuse_unread_overrides(cfg, "training")
    elif cfg.recipe.name != "quantize":
        refuse_unread_overrides(cfg, cfg.recipe.name)
        if world_size is not None:
            check_layout(for_generating(cfg, world_size), world_size)
    if cfg.recipe.trains or cfg.recipe.name == "quantize":
        _ = cfg.output_path


def find_recipe(name: str | None) -> Recipe:
    """A bundled name, a file or a dotted module. The recipe itself is not imported."""
    name = name or DEFAULT_RECIPE
    path = Path(name).expanduser()
    name = name if path.is_file() else our_recipe(name)
    if name in bundled.recipes():
        return Recipe(name, bundled.recipes()[name], trains=name not in _WITHOUT_TRAINING)
    if source := path.absolute() if path.is_file() else _module_file(name):
        refuse_torchtunes_code(source)
        return Recipe(path.stem if path.is_file() else name, source)
    choices = [*bundled.recipes(), *ALIASES, *(str(file) for file in Path(name).parent.glob("*.py"))]
    raise UserError(
        f"The recipe {name} is not a bundled recipe, a file or a module.{did_you_mean(name, choices)}\n"
        "`tune ls` lists the bundled ones."
    )


def import_recipe(recipe: Recipe) -> ModuleType:
    see_working_folder()
    if type(recipe) is not Recipe:  # a job such as `tune eval`, which carries its arguments
        module = sys.modules[type(recipe).__module__]
    elif _module_file(recipe.name) == recipe.path:
        module = import_user_module(recipe.name, f"The recipe is {recipe.name}")
    else:
        module = _import_file(recipe.path)
    if not callable(getattr(module, "main", None)):
        raise UserError(
            f"The recipe {recipe.path} has no main(cfg).\n"
            f"Define it, or start from a copy: `tune cp {DEFAULT_RECIPE} my_recipe.py`."
        )
    return module


def _module_file(name: str) -> Path | None:
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        return None
    see_working_folder()
    try:
        spec = find_spec(name)
    except (ModuleNotFoundError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def _import_file(path: Path) -> ModuleType:
    if path not in bundled.recipes().values():
        sys.path.append(str(path.parent))  # for the modules that the user keeps beside it
    # Under a name of our own, because a recipe called train.py or test.py must not replace another module.
    loader = SourceFileLoader("tune_recipe", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
