"""`tune cat`: a config as a run would see it."""

import argparse

from tuner.cli.arguments import add_config_arguments, config_from
from tuner.config import to_dict
from tuner.config.writer import dump


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, positional=True)
    parser.add_argument("--sort", action="store_true", help="put the keys in alphabetical order")


def run(args: argparse.Namespace) -> None:
    print(dump(to_dict(config_from(args, needs_model=False)), sort=args.sort), end="")
