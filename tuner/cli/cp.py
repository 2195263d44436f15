"""`tune cp`: a bundled file, as the user's own."""

import argparse
import shlex
from itertools import takewhile
from pathlib import Path

from tuner.compat.recipe_names import our_recipe
from tuner.compat.stock_configs import stock_config
from tuner.config import bundled
from tuner.config.layers import read_layers
from tuner.config.local_paths import local_path
from tuner.config.writer import dump, in_reading_order
from tuner.errors import UserError, did_you_mean
from tuner.launch.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a name that `tune ls` lists")
    parser.add_argument("destination", metavar="DEST", help="a new file, or a folder to put it in")
    parser.add_argument("-n", "--no-clobber", action="store_true", help="exit with 0, not 2, when DEST exists")
    parser.add_argument("--make-parents", action="store_true", help="missing folders are made, with or without this")


def run(args: argparse.Namespace) -> None:
    files = bundled.recipes() | bundled.configs() | bundled.scripts()
    name = our_recipe(args.name)
    source = files.get(name) or next((path for path in files.values() if path.name == name), None)
    if text := None if source else stock_config(name):
        source = Path(f"{name}.yaml")
    if source is None:
        raise UserError(f"{args.name} is not a bundled file.{did_you_mean(args.name, files)} `tune ls` lists them.")
    destination = local_path(args.destination, f"The destination is {args.destination}")
    if destination.is_dir() or args.destination.endswith("/"):
        destination /= source.name
    elif not destination.suffix[1:].isalpha():  # 1.5B_lora has none
        destination = destination.with_name(destination.name + source.suffix)

    if text is None:
        text = _self_contained(source, destination) if source.suffix == ".yaml" else source.read_text(encoding="utf-8")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError as error:
        if args.no_clobber and destination.exists():
            say(f"{destination} already exists, and was left as it is.")
            return
        raise UserError(f"{error.filename} already exists, and was left as it is. Choose another name.") from None
    except OSError as error:
        raise UserError(f"{destination} cannot be written: {error.strerror}.") from None
    say(f"Copied {source.stem} to {destination}")


def _self_contained(source: Path, destination: Path) -> str:
    """With its bases merged in, so that a later release cannot change what the copy trains."""
    lines = source.read_text(encoding="utf-8").splitlines(keepends=True)
    comment = "".join(takewhile(lambda line: line.startswith("#"), lines))
    if str(destination).isprintable():
        comment = comment.replace(f"--config {source.stem}", f"--config {shlex.quote(str(destination))}")
    return f"{comment}\n{dump(in_reading_order(read_layers(source).plain()))}"
