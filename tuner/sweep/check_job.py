"""The job that checks a sweep: each combination's recipe runs until it would read a weight, and writes nothing.

It is launched as a recipe is, on the sweep's own processes. It leaves the tokenised rows in the cache, for the runs.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tuner.config.layers import read_layers
from tuner.config.loader import config_of
from tuner.config.schema import Config, Recipe
from tuner.config.tree import Node
from tuner.launch.console import without_notices
from tuner.launch.job_folder import JobRequest, return_to_caller
from tuner.sweep.plan import PlannedRun, naming


@dataclass(frozen=True, kw_only=True)
class SweepCheck(Recipe):
    """Takes each combination's values, config and recipe to each rank."""

    runs: list[tuple[dict[str, str], Node, Recipe | str | None]]


def check_of(runs: list[PlannedRun]) -> JobRequest:
    """The job's own config is the least that loads, so that no notice about it repeats a run's."""
    listed = [(run.entry.values, run.request.tree, run.request.recipe) for run in runs]
    recipe = SweepCheck("sweep", Path(__file__), runs=listed)
    return JobRequest(read_layers(None, ["model.path=unused"]), runs[0].request.flags, recipe)


def main(cfg: Config) -> None:
    """Returns to the caller, for each combination, whether its run has already finished."""
    from tuner.core import ranks
    from tuner.launch.worker import run_recipe
    from tuner.rehearsal.dry_run import dry_run

    assert isinstance(cfg.recipe, SweepCheck)
    finished = []
    for values, tree, recipe in cfg.recipe.runs:
        with without_notices(), naming(values):
            run_cfg = config_of(tree, ranks.world_size())
            ranks.on_rank_zero(partial(_check_mirror, run_cfg))
            finished.append(dry_run(partial(run_recipe, recipe), run_cfg))
    if ranks.rank() == 0:
        return_to_caller(finished)


def _check_mirror(cfg: Config) -> None:
    from tuner.run.mirror.mirror import Mirror

    if cfg.sync_to:
        Mirror(cfg)  # tries the credentials
