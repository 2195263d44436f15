"""A step's line of metrics."""

from collections.abc import Mapping
from typing import SupportsFloat

from tuner.core import ranks
from tuner.errors import UserError
from tuner.run.metrics.history import Line, memory_metrics
from tuner.training.engine import Engine


def step_line(
    step: int,
    epoch: int,
    engine: Engine,
    seconds: float,
    loss: SupportsFloat,
    grad_norm: SupportsFloat,
    more_metrics: Mapping[str, SupportsFloat],
    of_rollout: Mapping[str, float],
) -> Line:
    """Of the step that the engine has just made. The figures of memory are this rank's."""
    of_rollout = dict(of_rollout)
    tokens = of_rollout.pop("tokens", engine.tokens)
    line: Line = {
        "step": step,
        "epoch": epoch,
        "loss": float(loss),
        "grad_norm": float(grad_norm),
        "lr": engine.lr,
        "tokens": tokens,
        "input_tokens": engine.input_tokens,
        "step_time_s": seconds,
        "tokens_per_second_per_gpu": tokens / seconds / ranks.world_size(),
        **engine.utilisation(seconds),
        **memory_metrics(engine.mesh.device),
    }
    named = {**of_rollout, **engine.metrics, **more_metrics}
    if taken := named.keys() & {*line, "val_loss", "skipped"}:
        raise UserError(f"The recipe logs a metric named {min(taken)}, as tune does. Give it another name.")
    line |= {key: float(value) for key, value in named.items()}
    if engine.skipped:
        line["skipped"] = True
    return line
