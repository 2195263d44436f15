"""Running a recipe as it is, and noting what its engine computes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np

from tuner.checkpoint.gather import gather_tensors
from tuner.config import Config
from tuner.training.engine import Engine

# With Adam's usual 1e-8, a gradient that is only rounding noise moves its weight by the whole learning rate.
LEAST_EPS = 1e-3


@dataclass
class Step:
    tokens: int
    loss: float
    grad_norm: float
    gradients: dict[str, np.ndarray]  # whole, before clipping


@dataclass
class Training:
    steps: list[Step] = field(default_factory=list)
    held_out_losses: list[float] = field(default_factory=list)
    replaced_eps: float | None = None


def observe(run_recipe: Callable[[Config], None], cfg: Config) -> Training:
    """Call it on every rank. Only rank 0's result has gradients."""
    training, losses = Training(), [float("nan")]
    forward_backward, update_weights, evaluate = Engine.forward_backward, Engine.update_weights, Engine.evaluate

    def noting_loss(engine: Engine, *args: Any, **kwargs: Any) -> float:
        losses.append(forward_backward(engine, *args, **kwargs))
        return losses[-1]

    def noting_step(engine: Engine, *args: Any, **kwargs: Any) -> float:
        gradients = {name: whole.numpy() for name, whole in gather_tensors(engine.stages, lambda p: p.grad)}
        for group in engine.optimizer.param_groups:  # here and not in the config, for a recipe's own optimizer too
            if isinstance(group.get("eps"), float) and group["eps"] < LEAST_EPS:
                training.replaced_eps, group["eps"] = group["eps"], LEAST_EPS
        norm = update_weights(engine, *args, **kwargs)
        training.steps.append(Step(engine.tokens, losses[-1], norm, gradients))
        return norm

    def noting_held_out(engine: Engine, *args: Any, **kwargs: Any) -> float:
        training.held_out_losses.append(evaluate(engine, *args, **kwargs))
        return training.held_out_losses[-1]

    with patch.multiple(Engine, forward_backward=noting_loss, update_weights=noting_step, evaluate=noting_held_out):
        run_recipe(cfg)
    return training
