"""`tune verify`: rehearse a layout on CPU processes or on GPUs, and compare it with one process."""

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from tuner.cli.arguments import add_config_arguments, training_config_from
from tuner.config.layout import check_layout
from tuner.errors import RunError, UserError
from tuner.launch import torchrun
from tuner.launch.console import say
from tuner.launch.worker import run_recipe

if TYPE_CHECKING:
    from tuner.rehearsal.verify.step_comparison import Check
    from tuner.rehearsal.verify.verification import Verification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a bundled name, a file or a dotted module (the one implied)"
    )
    add_config_arguments(parser)
    parser.add_argument("--nproc_per_node", "--nproc-per-node", metavar="N", default="1", help="processes a machine")
    parser.add_argument("--nnodes", metavar="M", default="1", help="machines; all their processes run on this one")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the layout runs (cpu)")
    parser.add_argument("--images", action="store_true", help="the rows have images, so rehearse with a vision tower")
    parser.add_argument("--layers", type=int, metavar="L", help="keep at least this many, for a recipe that names some")


def run(args: argparse.Namespace) -> None:
    world_size = torchrun.world_size_of({"nproc_per_node": args.nproc_per_node, "nnodes": args.nnodes})
    if world_size is None or (world_size == 1 and args.device == "cpu"):
        raise UserError(
            "tune verify compares several processes with one.\n"
            "Give their number, as you would to tune run: --nproc_per_node 8."
        )
    cfg = training_config_from(args, world_size)
    layout = check_layout(cfg, world_size)
    recipe = cfg.recipe
    assert recipe is not None

    from tuner.rehearsal.verify.spawn import warm_up

    warm_up()
    if args.device == "cuda":
        say(f"Rehearsing {recipe.name} as {layout} with a GPU for each process, and on one CPU process.")
    else:
        say(f"Rehearsing {recipe.name} as {layout} on {world_size} CPU processes, and on one.")

    from tuner.rehearsal.verify.step_comparison import first_difference
    from tuner.rehearsal.verify.verification import verify

    verification = verify(partial(run_recipe, recipe), cfg, layout, args.layers, args.device, args.images)
    _print(verification)
    if difference := first_difference(verification.checks):
        raise RunError(f"{recipe.name} as {layout} does not train as it does on one process.\n{difference}")
    print(f"Passed: {recipe.name} as {layout} trains as it does on one process.")


def _print(verification: "Verification") -> None:
    from tuner.core.terminal import print_table

    print_table(
        ["setting", "yours", "replaced by"],
        [(key, *map(_shown, values)) for key, values in verification.replaced.items()],
    )
    print()
    if verification.small.has_tower:
        print("The model has a narrow vision tower, and most rows have a random picture.\n")
    elif verification.real.vision:
        print("The rows are text. If yours have images, add --images to rehearse with a vision tower.\n")
    real, small = verification.real.sizes, verification.small.sizes
    print_table(
        ["model", *real],
        [("yours", *map(_shown, real.values())), ("rehearsed", *(_shown(small.get(title)) for title in real))],
        numbers=range(1, 1 + len(real)),
    )
    print()
    print_table(
        ["step", "quantity", "one process", "layout", "off by", "limit", "result"],
        map(_row, verification.checks),
        numbers=[0, 2, 3, 4, 5],
    )
    print()


def _row(check: "Check") -> list[str]:
    values = ["" if value is None else f"{value:.7g}" for value in (check.expected, check.found)]
    result = "same" if check.passed else "DIFFERS" + (f", first at {check.parameter}" if check.parameter else "")
    return [str(check.step or ""), check.what, *values, f"{check.error:.2g}", f"{check.tolerance:g}", result]


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value) if isinstance(value, str | int | float | dict) else "set"
