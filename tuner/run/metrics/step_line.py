"""A step's line of metrics."""

from collections.abc import Mapping
from typing import SupportsFloat

from tuner.core import ranks
from tuner.errors import UserError
from tuner.run.metrics.history import Line, memory_metrics
from tuner.training.engine import Engine

LOGGED_BY_REWARD = "log_metric/"  # a line keeps this prefix only where tune has a metric of the same name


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
    return {_shortest_name(key, line): value for key, value in line.items()}


def _shortest_name(key: str, line: Line) -> str:
    name = key.removeprefix(LOGGED_BY_REWARD)
    return key if name in line or name == "skipped" or name.startswith(("val_", "test_")) else name
