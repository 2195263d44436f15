"""The bundled recipe, with each micro-batch sent through the whole pipeline before the next starts."""

from collections.abc import Sequence

import tuner
from tuner.core.model_inputs import ModelInputs
from tuner.launch.recipe_loader import find_recipe, import_recipe
from tuner.parallel.executors import PipelineExecutor


def main(cfg: tuner.Config) -> None:
    run_together = PipelineExecutor.run

    def run_in_turn(executor: PipelineExecutor, micro_batch_inputs: Sequence[ModelInputs]) -> None:
        for inputs in micro_batch_inputs:
            run_together(executor, [inputs])

    PipelineExecutor.run = run_in_turn
    import_recipe(find_recipe("full_finetune_distributed")).main(cfg)
