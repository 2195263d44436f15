"""Arguments that several commands share."""

import argparse
import shlex

from tuner.config import Config, bundled
from tuner.config.checks import check_training
from tuner.config.loader import config_of
from tuner.config.tree import Node
from tuner.errors import UserError
from tuner.launch.config_source import is_override, read_tree
from tuner.launch.recipe_loader import find_recipe, with_recipe


def add_config_arguments(parser: argparse.ArgumentParser, *, positional: bool = False) -> None:
    """`--config` and overrides. Add a command's other positional arguments before this."""
    help = "a bundled config's name or a YAML file"
    if positional:
        parser.add_argument("named_config", nargs="?", metavar="CONFIG", help=help)
    parser.add_argument("--config", metavar="CONFIG", help=argparse.SUPPRESS if positional else help)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings that win; ~key removes one")


def config_from(args: argparse.Namespace, world_size: int | None = None, *, needs_model: bool = True) -> Config:
    return config_of(tree_from(args, needs_model=needs_model), world_size)


def training_config_from(args: argparse.Namespace, world_size: int | None = None) -> Config:
    """For a command that looks at the training of `args.recipe`, and so can do without an `output_dir`."""
    cfg = config_from(args, world_size)
    cfg = with_recipe(args.recipe, cfg)
    check_training(cfg, world_size)
    return cfg


def tree_from(args: argparse.Namespace, *, needs_model: bool = True) -> Node:
    """In native keys, whatever the format of the config."""
    # argparse gives an optional positional argument whatever comes first, even an override.
    for name in ["named_config", "recipe"]:
        if is_override(getattr(args, name, None) or ""):
            args.overrides.insert(0, getattr(args, name))
            setattr(args, name, None)
    if named := getattr(args, "named_config", None):
        if args.config not in (None, named):
            raise UserError(f"Both {named} and {args.config} are given as the config. Give one.")
        args.config = named
    for word in [getattr(args, "recipe", None) or "", *args.overrides]:
        if not is_override(word) and (word in bundled.configs() or word.endswith((".yaml", ".yml"))):
            raise UserError(f"{word} is a config, so it belongs after --config: write --config {shlex.quote(word)}.")
    recipe = getattr(args, "recipe", None)
    if recipe and not any(word.startswith("=") for word in args.overrides):  # `epochs = 3` names no recipe
        find_recipe(recipe)  # one that we lack says more than any fault in its config
    tree, args.recipe = read_tree(args.config, args.overrides, recipe, needs_model=needs_model)
    return tree
