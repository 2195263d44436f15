"""`tune export`: a Hugging Face folder from a checkpoint, on one process."""

import argparse
import logging
from pathlib import Path

from tuner.errors import UserError
from tuner.launch.recipe_loader import find_recipe, import_recipe

log = logging.getLogger("tuner")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder such as OUTPUT_DIR/checkpoints/step_100")
    parser.add_argument("destination", metavar="DEST", help="a new or empty folder")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="type of the weights (default: the run's)")
    parser.add_argument("--recipe", metavar="FILE", help="the recipe that trained it, if that changed the model")
    parser.add_argument("--model", metavar="PATH", help="the model that a LoRA run started from, if it has moved")


def run(args: argparse.Namespace) -> None:
    source, destination = Path(args.checkpoint).expanduser(), Path(args.destination).expanduser()
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise UserError(f"{destination} already exists, and is not an empty folder. Give a new one.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{destination} lies inside the checkpoint. Give a folder elsewhere.")

    from tuner.checkpoint import checkpoint_format

    checkpoint_format.require_checkpoint(source, str(source))
    checkpoint = checkpoint_format.open_checkpoint(source)
    recipe = import_recipe(find_recipe(args.recipe)) if args.recipe else None

    from tuner.checkpoint.export import export_checkpoint

    export_checkpoint(checkpoint, destination.resolve(), args.dtype, recipe, args.model)
    log.info(f"Exported step {checkpoint.step} to {destination}.")
