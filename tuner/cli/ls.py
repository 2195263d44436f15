"""`tune ls`: the bundled files, each with the first line of its opening comment."""

import argparse
from pathlib import Path

from tuner.config import bundled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    groups = {"RECIPES": bundled.recipes(), "CONFIGS": bundled.configs(), "JOB SCRIPTS": bundled.scripts()}
    width = max(len(name) for files in groups.values() for name in files)
    for title, files in groups.items():
        print(title)
        for name, path in files.items():
            print(f"  {name:<{width}}  {_summary(path)}")
        print()
    print("`tune cp NAME DEST` gives you a copy to edit. torchtune's recipe and config names work too.")


def _summary(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    return next(line for line in lines if not line.startswith("#!")).strip('#" ')
