"""Runs a recipe as far as its first weight, so that it makes every check. Its output folder is only read."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

from tuner.assembly.build import WEIGHT_LOADER, WeightLoader
from tuner.config import Config
from tuner.errors import Finished, UserError
from tuner.run.output.claim import OUTPUT_CLAIMER, check_claim


class _ReachedWeights(BaseException):
    """Leaves the recipe, past any `except Exception` in it."""


class _StoppingLoader(WeightLoader):
    def load(self, *arguments: Any) -> NoReturn:
        raise _ReachedWeights


def dry_run(run_recipe: Callable[[Config], None], cfg: Config) -> bool:
    """Whether the run has already finished. Raises what the recipe refuses. Call it on every rank."""

    def claim(*arguments: Any) -> Any:
        check_claim(*arguments)
        return nullcontext()

    try:
        with OUTPUT_CLAIMER.supplied(claim), WEIGHT_LOADER.supplied(_StoppingLoader()):
            run_recipe(cfg)
    except _ReachedWeights:
        return False
    except Finished:
        return True
    raise UserError("The recipe never called tuner.load_weights, so it trains nothing that a sweep could rank.")
