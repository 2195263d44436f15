"""`tune export`: a Hugging Face folder from a checkpoint, on one process."""

import argparse
import logging
import shlex
from functools import partial
from pathlib import Path

from tuner.config.local_paths import local_path
from tuner.errors import UserError
from tuner.launch.recipe_loader import find_recipe, import_recipe

log = logging.getLogger("tuner")

_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth", ".onnx", ".zip", ".tar", ".gz", ".tgz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder such as OUTPUT_DIR/checkpoints/step_100")
    parser.add_argument("destination", metavar="DEST", help="a new or empty folder")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="type of the weights (default: the run's)")
    parser.add_argument("--recipe", metavar="FILE", help="the recipe that trained it, if that changed the model")
    parser.add_argument("--model", metavar="PATH", help="the model that a LoRA run started from, if it has moved")


def run(args: argparse.Namespace) -> None:
    source = local_path(args.checkpoint, f"The checkpoint is {args.checkpoint}")
    destination = local_path(args.destination, f"The destination is {args.destination}")
    if destination.suffix.lower() in _FILE_SUFFIXES:
        _refuse_file_name(source, destination)
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise UserError(f"{destination} already exists, and is not an empty folder. Give a new one.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{destination} lies inside the checkpoint. Give a folder elsewhere.")

    from tuner.checkpoint import checkpoint_format

    checkpoint_format.require_checkpoint(source, str(source))
    checkpoint = checkpoint_format.open_checkpoint(source)
    recipe = import_recipe(find_recipe(args.recipe)) if args.recipe else None

    from tuner.checkpoint.export import export_checkpoint
    from tuner.run.output.run_folder import CARD
    from tuner.run.publish.card_settings import without_private_settings

    edit_cards = partial(without_private_settings, card_name=CARD)
    export_checkpoint(checkpoint, destination.resolve(), args.dtype, recipe, args.model, edit_cards)
    log.info(f"Exported step {checkpoint.step} to {destination}.")


def _refuse_file_name(source: Path, destination: Path) -> None:
    checkpoint, folder, file = (shlex.quote(str(path)) for path in (source, destination.with_suffix(""), destination))
    opening = f"{destination} names a file, but an export is a Hugging Face folder."
    if destination.suffix.lower() != ".gguf":
        raise UserError(f"{opening}\nName a folder: tune export {checkpoint} {folder}")
    raise UserError(
        f"{opening}\nExport to a folder, then convert that with llama.cpp (see docs/serving.md):\n"
        f"  tune export {checkpoint} {folder}\n"
        f"  python llama.cpp/convert_hf_to_gguf.py {folder} --outfile {file}"
    )
