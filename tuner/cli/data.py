"""`tune data`: what would be trained on, and what is wrong with it."""

import argparse
import io
import logging
import sys

from tuner.cli.arguments import add_config_arguments, training_config_from
from tuner.config.objective_checks import implied_row_kind, with_pairs
from tuner.errors import UserError

_SAMPLE_ROWS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--rows", type=_row_count, metavar="N|all", help=f"rows to show (default: {_SAMPLE_ROWS}; with --json, all)"
    )
    parser.add_argument("--recipe", help="the recipe that will train on them (the one that the config implies)")
    parser.add_argument("--json", action="store_true", help="print the token ids and mask of each training sequence")


def run(args: argparse.Namespace) -> None:
    cfg = training_config_from(args)

    from rich.console import Console

    from tuner.data import inspection
    from tuner.data.preparation import read_data
    from tuner.models.hub import find_model

    source = find_model(cfg.model, weights=False)
    try:
        data = read_data(cfg, source, implied_row_kind(cfg))
    except UserError as refusal:
        if cfg.dpo or cfg.grpo or (cfg.recipe and cfg.recipe.trains):
            raise
        try:  # a user's recipe may train on pairs without any key that says so
            data = read_data(with_pairs(cfg), source, "pair")
        except UserError:
            raise refusal from None
    rows = None if args.rows == "all" else args.rows
    if args.json:
        for text in inspection.problems(data):
            logging.getLogger("tuner").warning("%s", text)
        for line in inspection.json_lines(data, rows):
            print(line)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # rows hold any character, and a locale may not
        inspection.print_report(data, _SAMPLE_ROWS if args.rows is None else rows, Console(soft_wrap=True))


def _row_count(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of rows nor the word all")
    return text if text == "all" else int(text)
