"""Arguments that several commands share."""

import argparse
import shlex
from pathlib import Path

from tuner.compat.inference_keys import recipe_of
from tuner.compat.stock_configs import stock_config
from tuner.compat.translator import is_torchtune_config, translate
from tuner.config import Config, bundled
from tuner.config.generation_keys import NO_ROWS, fit_for_generating, implied_recipe
from tuner.config.layers import apply_override, read_layers
from tuner.config.loader import config_of
from tuner.config.tree import Node, read_yaml
from tuner.errors import UserError
from tuner.launch.recipe_loader import find_recipe, generates


def add_config_arguments(parser: argparse.ArgumentParser, *, positional: bool = False) -> None:
    """`--config` and overrides. Add a command's other positional arguments before this."""
    help = "a bundled config's name or a YAML file"
    if positional:
        parser.add_argument("named_config", nargs="?", metavar="CONFIG", help=help)
    parser.add_argument("--config", metavar="CONFIG", help=argparse.SUPPRESS if positional else help)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings that win; ~key removes one")


def config_from(
    args: argparse.Namespace, world_size: int | None = None, *, needs_output: bool = False, needs_model: bool = True
) -> Config:
    """A command that only looks at a run can do without an `output_dir`."""
    tree = tree_from(args, needs_model=needs_model)
    if not needs_model:  # the command reads the config alone, which may be one that trains nothing
        args.recipe = getattr(args, "recipe", None) or implied_recipe(tree)
        fit_for_recipe(tree, args.recipe, world_size)
    if not needs_output and "output_dir" not in tree.value:
        apply_override(tree, "output_dir=runs/unnamed")
    return config_of(tree, world_size)


def fit_for_recipe(tree: Node, recipe: str | None, world_size: int | None) -> None:
    """Supply the keys that only a training needs."""
    if generates(recipe):
        fit_for_generating(tree, world_size)
    elif recipe == "quantize" and "dataset" not in tree.value:
        apply_override(tree, f"dataset.path={NO_ROWS}")


def tree_from(args: argparse.Namespace, *, needs_model: bool = True) -> Node:
    """In native keys, whatever the format of the config."""
    # argparse gives an optional positional argument whatever comes first, even an override.
    for name in ["named_config", "recipe"]:
        if _is_override(getattr(args, name, None) or ""):
            args.overrides.insert(0, getattr(args, name))
            setattr(args, name, None)
    if named := getattr(args, "named_config", None):
        if args.config not in (None, named):
            raise UserError(f"Both {named} and {args.config} are given as the config. Give one.")
        args.config = named
    for word in [getattr(args, "recipe", None) or "", *args.overrides]:
        if not _is_override(word) and (word in bundled.configs() or word.endswith((".yaml", ".yml"))):
            raise UserError(f"{word} is a config, so it belongs after --config: write --config {shlex.quote(word)}.")
    recipe = getattr(args, "recipe", None)
    if recipe and not any(word.startswith("=") for word in args.overrides):  # `epochs = 3` names no recipe
        find_recipe(recipe)  # one that we lack says more than any fault in its config
    stock = stock_config(args.config) if args.config and not Path(args.config).is_file() else None
    tree = read_yaml(stock.encode(), args.config, layer=0) if stock else read_layers(args.config)
    for override in args.overrides:
        apply_override(tree, override)
    if not is_torchtune_config(tree):
        return tree
    args.recipe = recipe or recipe_of(tree)
    return translate(tree, args.recipe, needs_model=needs_model)


def _is_override(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return "/" not in key and (bool(equals) or key.startswith("~"))
