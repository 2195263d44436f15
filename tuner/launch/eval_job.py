"""The job of `tune eval` and `tuner.evaluate`. It is launched as a recipe is, and is its own `main`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tuner.config import Config
from tuner.config.generation_keys import check_generation_keys, for_generating
from tuner.config.loader import config_of
from tuner.config.schema import Recipe
from tuner.config.tree import Node
from tuner.errors import UserError
from tuner.launch.job_folder import return_to_caller

Output = Literal["table", "json", "return"]


@dataclass(frozen=True, kw_only=True)
class Evaluation(Recipe):
    """Takes what was asked to each rank."""

    models: list[str]
    fail_below: float | None
    output: Output
    other_runs: list[Node]  # the configs of the run folders after the first


def evaluation_of(
    trees: Sequence[Node], *, models: list[str], output: Output, fail_below: float | None = None
) -> Evaluation:
    """`trees` has a config for each run to score."""
    if any("output_dir" not in tree.value or tree.value["output_dir"].value is None for tree in trees):
        raise UserError(
            "output_dir is not set.\nName a run's folder, as in `tune eval runs/first`, or add output_dir=FOLDER "
            "for the predictions."
        )
    return Evaluation(
        "eval",
        Path(__file__),
        trains=False,
        models=models,
        fail_below=fail_below,
        output=output,
        other_runs=[*trees[1:]],
    )


def main(cfg: Config) -> None:
    from tuner.core import ranks
    from tuner.evaluation import results
    from tuner.evaluation.evaluator import check_threshold, evaluate

    asked = cfg.recipe
    assert isinstance(asked, Evaluation)
    configs = [cfg, *(config_of(tree, ranks.world_size()) for tree in asked.other_runs)]
    configs = [for_generating(each, ranks.world_size()) for each in configs]
    for each in configs:
        check_generation_keys(each, "eval")
        if asked.fail_below is not None and asked.fail_below > 1 and not each.eval.scorer:
            raise UserError(f"--fail-below is {asked.fail_below:g}, but scores go from 0 to 1. Write 0.8, or 80%.")
    evaluations = []
    for each in configs:
        if outcome := evaluate(each, asked.models, gated=asked.fail_below is not None):
            evaluations.append(outcome[0])
            if asked.output == "table":
                if asked.other_runs:
                    print(f"\n{each.output_dir}")
                results.print_results(*outcome)
    if evaluations and asked.output == "json":
        print(results.as_json(*evaluations))
    if evaluations and asked.output == "return":
        return_to_caller(json.loads(results.as_json(*evaluations)))
    if asked.fail_below is not None:
        for evaluation in evaluations:
            check_threshold(evaluation, asked.fail_below)
