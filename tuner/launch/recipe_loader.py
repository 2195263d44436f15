"""Finding and importing a recipe."""

import re
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from tuner.compat.recipe_names import ALIASES, check_alias, our_recipe, refuse_torchtunes_code
from tuner.config import bundled
from tuner.config.components import import_user_module, see_working_folder
from tuner.config.objective_checks import refuse_pairs, refuse_teacher, require_teacher, use_pairs
from tuner.config.schema import Config, Recipe
from tuner.errors import UserError, did_you_mean

DEFAULT_RECIPE = "full_finetune_distributed"


def recipe_for(name: str | None, cfg: Config) -> Recipe:
    """The named recipe, or the one that the config implies, once the two are known to suit each other.

    Its calls show what it trains. Where they do not, the calls themselves refuse a key that they would ignore.
    """
    cfg.recipe = find_recipe(name or ("dpo" if cfg.dpo else "distill" if cfg.teacher else None))
    if name in ALIASES and cfg.recipe.path in bundled.recipes().values():
        check_alias(name, cfg)
    calls = calls_of(cfg.recipe)
    if "prepare_pairs" in calls and "prepare_data" not in calls:
        use_pairs(cfg)
    if "prepare_data" in calls and "prepare_pairs" not in calls:
        refuse_pairs(cfg)
    if cfg.recipe.path in bundled.recipes().values():
        (require_teacher if "find_teacher" in calls else refuse_teacher)(cfg)
    return cfg.recipe


def generates(name: str | None) -> bool:
    return name is not None and "open_generator" in calls_of(find_recipe(name))


def calls_of(recipe: Recipe) -> set[str]:
    """The public names that its text calls as `tuner.NAME(...)`."""
    return set(re.findall(r"^[^#\n]*?\btuner\.(\w+)\(", recipe.path.read_text("utf-8", "replace"), re.MULTILINE))


def find_recipe(name: str | None) -> Recipe:
    """A bundled name, a file or a dotted module. The recipe itself is not imported."""
    name = name or DEFAULT_RECIPE
    path = Path(name).expanduser()
    name = name if path.is_file() else our_recipe(name)
    if name in bundled.recipes():
        return Recipe(name, bundled.recipes()[name])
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
    if _module_file(recipe.name) == recipe.path:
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
