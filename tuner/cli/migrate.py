"""`tune migrate`: a config of torchtune's, as a native one that does the same."""

import argparse

from tuner.cli.arguments import add_config_arguments, config_from
from tuner.compat.migration import without_defaults
from tuner.config.generation_keys import generating_recipe
from tuner.config.writer import dump
from tuner.launch.recipe_loader import with_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, positional=True)
    parser.add_argument("--recipe", help="the recipe that runs it (the one that the config implies)")


def run(args: argparse.Namespace) -> None:
    cfg = config_from(args, needs_model=False)
    cfg = with_recipe(args.recipe or generating_recipe(cfg), cfg)
    if args.recipe == "quantize":  # no key implies it
        print("# tune run quantize --config THIS_FILE")
    print(dump(without_defaults(cfg)), end="")
