"""The bundled recipe, with each micro-batch sent through the whole pipeline before the next starts."""

from collections.abc import Sequence
from typing import Any

import tuner
from tuner.core.batch import Batch
from tuner.launch.recipe_loader import find_recipe, import_recipe
from tuner.parallel.executors import PipelineExecutor


def main(cfg: tuner.Config) -> None:
    run_together = PipelineExecutor.run

    def run_in_turn(executor: PipelineExecutor, batches: Sequence[Batch], *arguments: Any) -> None:
        for batch in batches:
            run_together(executor, [batch], *arguments)

    PipelineExecutor.run = run_in_turn
    import_recipe(find_recipe("full_finetune_distributed")).main(cfg)
