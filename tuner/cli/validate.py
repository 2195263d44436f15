"""`tune validate`: every check that needs no weights or data. Only that of `sync_to` needs the network."""

import argparse
from math import lcm, prod
from pathlib import Path
from typing import Any

import tuner
from tuner.cli.arguments import add_config_arguments, config_from
from tuner.config import Config
from tuner.config.checks import check_training
from tuner.config.components import resolve
from tuner.config.data_checks import has_rows, sections
from tuner.config.generation_keys import for_generating, generating_recipe
from tuner.config.layout import check_layout
from tuner.config.schema.training import ModelConfig
from tuner.launch import torchrun
from tuner.launch.console import say
from tuner.launch.recipe_loader import check_bundled_job, import_recipe, with_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, positional=True)
    parser.add_argument("--recipe", help="the recipe that will run it (the one that the config implies)")
    parser.add_argument(
        "--nproc_per_node", "--nproc-per-node", metavar="N", help="check the layout for this many processes a machine"
    )
    parser.add_argument("--nnodes", metavar="M", help="and this many machines")


def run(args: argparse.Namespace) -> None:
    flags = {name: getattr(args, name) for name in ["nproc_per_node", "nnodes"] if getattr(args, name)}
    world_size = torchrun.world_size_of(flags) if flags else None
    cfg = config_from(args, world_size, needs_model=False)
    cfg = with_recipe(args.recipe or generating_recipe(cfg), cfg)
    recipe = cfg.recipe
    assert recipe is not None
    if recipe.trains or (recipe.trains is None and has_rows(cfg)):
        check_training(cfg, world_size)
        _ = cfg.output_path
        if cfg.sync_to:
            from tuner.run.mirror.mirror import Mirror

            Mirror(cfg)  # tries the credentials
    else:
        cfg = for_generating(cfg, world_size)
    check_bundled_job(cfg, world_size)
    layout = check_layout(cfg, world_size or _fewest_processes(cfg))

    # Only now, so that a mistake in the config is refused without waiting for torch.
    from tuner.data.tool_definitions import tool_definitions
    from tuner.models.families import architecture_of
    from tuner.optim.optimizer import check_optimizer
    from tuner.rl.rewards import Rewards
    from tuner.training.teacher import check_teacher_plan

    import_recipe(recipe)
    check_optimizer(cfg, layout)
    for key, section in sections(cfg):
        for name in ["_component_", "transform"]:
            if dotted_name := getattr(section, name):
                resolve(dotted_name, cfg.describe(f"{key}.{name}"))
    if cfg.grpo:
        Rewards(cfg).load()
        tool_definitions(cfg)
    if description := _description(cfg.model):
        tuner.check_tp_plan(cfg, architecture_of(description, f"{cfg.model.path}/config.json"), layout)
    else:
        say(f"{cfg.model.path} is neither a folder nor in the cache, so nothing was checked against the model.")
    if cfg.teacher:
        description = _description(cfg.teacher)
        if description:
            check_teacher_plan(cfg, architecture_of(description, f"{cfg.teacher.path}/config.json"), layout)
        else:
            say(f"{cfg.teacher.path} is neither a folder nor in the cache, so the teacher was not checked.")
    print(f"{args.config or 'The config'} is valid for {recipe.name}" + (f", as {layout}." if world_size else "."))


def _description(model: ModelConfig) -> dict[str, Any] | None:
    """A folder that is not there yet is no fault of the config's: the model may be fetched later, or elsewhere."""
    from tuner.hub_client import is_hub_id
    from tuner.models.hub import description_at_hand

    return description_at_hand(model) if Path(model.path).exists() or is_hub_id(model.path) else None


def _fewest_processes(cfg: Config) -> int:
    sharers = abs(cfg.data_parallel_shard_dim) * cfg.tensor_parallel_dim * cfg.context_parallel_dim
    if cfg.data_parallel_shard_dim == -1:
        sharers = lcm(sharers, cfg.expert_parallel_dim)
    return prod([cfg.data_parallel_replicate_dim, sharers, cfg.pipeline_parallel_dim])
