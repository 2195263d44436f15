"""`tune plan`: memory for each rank, disk, and which layouts fit. It needs no GPU and no weights."""

import argparse
import json
import re
import shlex
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuner.cli.arguments import add_config_arguments, training_config_from
from tuner.config import Config
from tuner.config.layout import check_layout
from tuner.core.libraries import unstable_api
from tuner.errors import UserError
from tuner.launch import torchrun
from tuner.launch.worker import run_recipe

if TYPE_CHECKING:
    from tuner.rehearsal.plan.planner import Plan

_GIB = 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a bundled name, a file or a dotted module (the one implied)"
    )
    add_config_arguments(parser)
    parser.add_argument("--recipe", dest="recipe_flag", metavar="RECIPE", help="the same, as a flag")
    parser.add_argument("--nproc_per_node", "--nproc-per-node", metavar="N", default="1", help="processes a machine")
    parser.add_argument("--nnodes", metavar="M", default="1", help="machines")
    parser.add_argument(
        "--gpu-memory", "--gpu_memory", metavar="SIZE", help="each rank's memory (this machine's GPU, or else 80GiB)"
    )
    parser.add_argument("--images", action="store_true", help="the rows have images, so count the vision tower")
    parser.add_argument("--no-search", action="store_true", help="do not look for the longest row or other layouts")
    parser.add_argument("--every-layer", action="store_true", help="trace them all, for a recipe that changes some")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    world_size = torchrun.world_size_of({"nproc_per_node": args.nproc_per_node, "nnodes": args.nnodes})
    if world_size is None:
        raise UserError("tune plan needs the job's size as numbers, as in --nproc_per_node 8 --nnodes 2.")
    if args.recipe_flag:  # any first word is then an override
        args.overrides = [*filter(None, [args.recipe]), *args.overrides]
        args.recipe = args.recipe_flag
    memory = None if args.gpu_memory is None else _bytes(args.gpu_memory)

    def load(overrides: Sequence[str]) -> Config:
        own = deepcopy(args)
        own.overrides += overrides
        return training_config_from(own, world_size)

    cfg = load([])
    layout = check_layout(cfg, world_size)

    with unstable_api("tune plan", "torch", "measure the job with `tune run --smoke`"):
        import_module("tuner.rehearsal.plan.torch_internals")

    from tuner.rehearsal.job import job_of
    from tuner.rehearsal.plan.planner import make_plan

    job = job_of(partial(run_recipe, cfg.recipe), cfg, layout, args.images)
    plan = make_plan(
        job, load, int(args.nproc_per_node), memory, search=not args.no_search, every_layer=args.every_layer
    )
    if args.json:
        print(json.dumps(_as_json(plan), indent=2))
    else:
        _print(plan, searched=not args.no_search)


def _bytes(text: str) -> int:
    """GPUs are sold in GB that are GiB, so both mean that."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([MGT])(?:i?B)?)?", text, re.IGNORECASE)
    if not match or not float(match[1]):
        raise UserError(f"--gpu-memory is {text}, which is not an amount of memory. Write it like 80GiB.")
    return round(float(match[1]) * {"M": 2**20, "G": 2**30, "T": 2**40}[(match[2] or "G").upper()])


def _as_json(plan: "Plan") -> dict[str, Any]:
    def gib(size: float) -> float:
        return round(size / _GIB, 6)

    estimate, needs = plan.estimate, plan.footprint
    return {
        "peak_gib": gib(estimate.peak),
        "fits": plan.fits,
        "worst_routing_peak_gib": plan.worst_routing_peak and gib(plan.worst_routing_peak),
        "parts": {part: gib(size) for part, size in estimate.parts.items()},
        "memory_gib": gib(plan.memory),
        "usable_gib": gib(plan.limit),
        "device": plan.device,
        "dtype": plan.dtype,
        "layout": str(plan.job.layout),
        "pipeline_rank": estimate.pipeline_rank,
        "row_tokens": plan.job.row_tokens,
        "images": plan.job.has_images,
        "micro_batches": estimate.trace.micro_batches,
        "micro_batch_tokens": estimate.trace.micro_batch_tokens,
        "longest_row_tokens": plan.longest_row,
        **{f"{name}_gib": gib(size) for name, size in vars(needs).items()},
        "alternatives": [
            {
                "overrides": each.overrides,
                "layout": str(each.layout),
                "peak_gib": gib(each.peak),
                "same_training": each.same_training,
            }
            for each in plan.alternatives
        ],
    }


def _print(plan: "Plan", searched: bool) -> None:
    from tuner.core.terminal import print_table

    job, estimate, needs = plan.job, plan.estimate, plan.footprint
    count, tokens, cfg = estimate.trace.micro_batches, estimate.trace.micro_batch_tokens, job.cfg
    print(f"{cfg.model.path} as {job.layout}, on {plan.device}, in {plan.dtype}.")
    print(
        f"Rows of up to {job.row_tokens:,} tokens"
        + ("" if cfg.tokenizer.max_seq_len else " (set tokenizer.max_seq_len to plan for others)")
        + f"; a rank's step is {count} {'micro-batches' if count > 1 else 'micro-batch'} of {tokens:,} tokens."
    )
    if job.has_images:
        print("The rows are taken to be all pictures, and the vision tower is counted.")
    elif job.source.config.get("text_config"):
        print("The rows are taken to be text. If they have images, add --images to count the vision tower.")
    print()
    where = f"pipeline rank {estimate.pipeline_rank}, the fullest" if job.layout.pp > 1 else "each rank"
    rows = [*estimate.parts.items(), ("peak", estimate.peak)]
    print_table([f"memory of {where}", "GiB"], [(name, _amount(size)) for name, size in rows], numbers=[1])
    print()
    verdict = "It fits" if plan.fits else "It does NOT fit"
    print(f"{verdict}: {_amount(estimate.peak)} GiB, of {_amount(plan.limit)} usable in {_amount(plan.memory)} GiB.")
    if (worst := plan.worst_routing_peak) == estimate.peak:
        print("How the tokens are routed to the experts does not change that.")
    elif worst:
        print(
            f"That is with balanced routing. If all tokens chose one rank's experts in every layer, it would need "
            f"{_amount(worst)} GiB, which {'fits too' if worst <= plan.limit else 'does not fit'}."
        )
    if searched and plan.longest_row:
        print(f"Rows of up to {plan.longest_row:,} tokens fit, one to a micro-batch.")
    elif searched:
        print("With these settings, shorter rows do not fit either.")
    print()

    saves = f"a checkpoint is {_amount(needs.checkpoint)}, and an export {_amount(needs.export)}"
    if cfg.keep_last_n_checkpoints is None:
        saves += "; every further save adds a checkpoint"
    also = [
        ("disk in output_dir", needs.disk, saves),
        ("download", needs.download, f"the model's files are {_amount(needs.model_files)}, on the first machine"),
        ("host memory", needs.host, "on each machine"),
    ]
    print_table(["also needs", "GiB", ""], [(name, _amount(size), note) for name, size, note in also], numbers=[1])
    print()
    if plan.alternatives:
        print("These fit, least costly first:\n")
        print_table(
            ["layout", "GiB", "training", "overrides"],
            [
                (
                    str(each.layout),
                    _amount(each.peak),
                    "the same" if each.same_training else "rounds more",
                    shlex.join(each.overrides),
                )
                for each in plan.alternatives
            ],
            numbers=[1],
        )
        print()
    elif searched and not plan.fits:
        print(
            "No layout or setting that was tried fits. Add machines, shorten the rows, or train adapters (lora.rank)."
        )


def _amount(size: float) -> str:
    return f"{size / _GIB:,.{1 if size >= 10 * _GIB else 2}f}"
