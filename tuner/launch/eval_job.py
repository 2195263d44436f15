"""The job of `tune eval` and `tuner.evaluate`. It is launched as a recipe is, and is its own `main`."""

import json
import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tuner.config import Config
from tuner.config.generation_keys import check_generation_keys, for_generating
from tuner.config.loader import config_of
from tuner.config.schema import Recipe
from tuner.config.tree import Node
from tuner.core.terminal import printable
from tuner.errors import UserError
from tuner.launch.job_folder import return_to_caller
from tuner.run.output.run_folder import RunFolder

log = logging.getLogger("tuner")

Output = Literal["table", "json", "return"]


@dataclass(frozen=True, kw_only=True)
class Evaluation(Recipe):
    """Takes what was asked to each rank."""

    models: list[str]
    fail_below: float | None
    output: Output
    other_runs: list[Node]  # the configs of the run folders after the first
    sweeps: list[str]  # the folders of the sweeps that the runs belong to


def evaluation_of(
    trees: Sequence[Node],
    *,
    models: list[str],
    output: Output,
    fail_below: float | None = None,
    sweeps: Sequence[str] = (),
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
        sweeps=[*sweeps],
    )


def main(cfg: Config) -> None:
    from tuner.core import ranks
    from tuner.evaluation import results
    from tuner.evaluation.evaluator import BaseAnswers, check_threshold, evaluate
    from tuner.evaluation.score_tables import print_results, print_runs
    from tuner.rl.tool_answers import answer_with_tools

    asked = cfg.recipe
    assert isinstance(asked, Evaluation)
    configs = [cfg, *(config_of(tree, ranks.world_size()) for tree in asked.other_runs)]
    configs = [for_generating(each, ranks.world_size()) for each in configs]
    for each in configs:
        check_generation_keys(each, "eval")
        if asked.fail_below is not None and asked.fail_below > 1 and not each.eval.scorer:
            raise UserError(f"--fail-below is {asked.fail_below:g}, but scores go from 0 to 1. Write 0.8, or 80%.")
    outcomes = []
    base_answers: BaseAnswers = {}
    for each in configs:
        # A sweep ranks a run that kept its best weights by those.
        has_best = bool(asked.sweeps) and RunFolder(each.output_path).best.is_dir()
        models = asked.models or (["base", "final", "best"] if has_best else [])
        if outcome := evaluate(each, models, asked.fail_below is not None, base_answers, answer_with_tools):
            outcomes.append(outcome)
            if asked.output == "table" and (not asked.sweeps or each is configs[0]):
                if asked.other_runs:
                    print(f"\n{each.output_dir}")
                print_results(*outcome)
    evaluations = [evaluation for evaluation, _ in outcomes]
    if outcomes[1:] and asked.output == "table":
        print_runs([str(each.output_dir) for each in configs], outcomes)
    for sweep in asked.sweeps:
        log.info("%s", printable(f"To add the scores to the sweep's page: tune report {shlex.quote(sweep)}"))
    if evaluations and asked.output == "json":
        print(results.as_json(*evaluations))
    if evaluations and asked.output == "return":
        return_to_caller(json.loads(results.as_json(*evaluations)))
    if asked.fail_below is not None:
        for evaluation in evaluations:
            check_threshold(evaluation, asked.fail_below)
