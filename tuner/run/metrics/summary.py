"""The account of a run: summary.json, and what is shown at the end."""

import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
import plotille
import torch
from tqdm import tqdm

from tuner.config.environment import Environment, reveal
from tuner.core.mesh import Mesh
from tuner.errors import RunError, Stopped, UserError
from tuner.run.metrics.history import History
from tuner.run.output.claim import Output
from tuner.run.output.disk_space import export_dtype
from tuner.run.step_source import StepSource

_WIDTH, _HEIGHT = 60, 10
_PACKAGES = ("tune-finetuning", "torch", "torchao", "tokenizers", "transformers")


def summarise(
    status: str,
    error: BaseException | None,
    output: Output,
    step_source: StepSource,
    mesh: Mesh,
    history: History,
    scores: dict[str, Any],
    out_of_patience: bool,
) -> dict[str, Any]:
    cfg, folder, identity = output.cfg, output.folder, output.start.record["identity"]
    steps, finished = history.lines[-1]["step"] if history.lines else 0, status == "finished"
    sections = [section for split in step_source.data.inputs.values() for section in split]
    stopped_early = out_of_patience and steps < step_source.total_steps
    # Only our own messages, since another's might quote a secret that the config does not know of.
    message = str(error) if isinstance(error, RunError | Stopped | UserError) else error and type(error).__name__
    conceal = cfg.environment.conceal
    teacher = cfg.teacher and {"path": conceal(cfg.teacher.path), "sha256": identity["teacher"]["sha256"]}
    return {
        "format": 1,
        "status": status,
        "message": message and conceal(str(message)),
        "steps": steps,
        "total_steps": step_source.total_steps,
        "position": step_source.position(steps),
        "early_stopping": {"patience": cfg.early_stopping_patience} if stopped_early else None,
        "skipped_steps": len(history.series("skipped")),
        "rows_skipped": sum({each["section"]: each["rows_skipped"] for each in sections}.values()),
        "tokens": sum(history.series("tokens").values()),
        "peak_memory_gib": max(history.series("peak_memory_gib").values(), default=None),
        "scores": {"loss": next(reversed(history.series("loss").values()), None), **scores},
        "export": conceal(str(folder.final)) if finished else None,
        "best_export": conceal(str(folder.best)) if finished and "best_step" in scores else None,
        "export_dtype": export_dtype(cfg, output.source.architecture),
        "hardware": {
            "device": torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "cpu",
            "processes": mesh.layout.world_size,
            "layout": str(mesh.layout),
        },
        "inputs": {
            "recipe": identity["recipe"],
            "model": {"path": output.source.name, "revision": output.source.revision, "sha256": identity["weights"]},
            **({"teacher": teacher} if teacher else {}),
            **({"adapter": identity["adapter"]} if identity.get("adapter") else {}),
            "data": _stored_inputs(step_source.data.inputs, cfg.environment),
            "token_hashes": identity["data"],
            "rows_per_step": identity["rows_per_step"],
            "dtype": identity["dtype"]["used"],
            "versions": versions(),
        },
    }


def _stored_inputs(inputs: Mapping[str, Any], environment: Environment) -> dict[str, Any]:
    stored = deepcopy(dict(inputs))
    for file in (file for sections in stored.values() for section in sections for file in section["files"]):
        file["name"] = environment.conceal(file["name"])
    return stored


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package.removesuffix("-finetuning")] = metadata.version(package)
    return found


def describe_run(summary: Mapping[str, Any], history: History) -> str:
    # On rewards, the loss stays near 0 however well the run goes.
    name = "reward" if history.series("no_signal_share") else "loss"
    values, seconds = history.series(name), sum(history.series("step_time_s").values())
    scores = summary["scores"]
    initial, val, best, test = (f"{kind}_{name}" for kind in ("initial_val", "val", "best_val", "test"))
    rows = {
        "steps": f"{summary['steps']:,}" + (f" ({skipped} skipped)" if (skipped := summary["skipped_steps"]) else ""),
        name: values and f"{next(iter(values.values())):.4f} -> {next(reversed(values.values())):.4f}",
        f"val {name}": val in scores and f"{_number(scores.get(initial))} -> {_number(scores[val])}",
        "best": best in scores and f"{scores[best]:.4f} at step {scores['best_step']}",
        f"test {name}": test in scores and _number(scores[test]),
        "trained": seconds
        and f"{summary['tokens']:,} tokens in {tqdm.format_interval(seconds)} ({summary['tokens'] / seconds:,.0f}/s)",
        "peak memory": summary["peak_memory_gib"] and f"{summary['peak_memory_gib']:.2f} GiB a rank",
        "model": reveal(summary["export"] or ""),
        "best model": reveal(summary["best_export"] or ""),
    }
    table = [f"{title:>11}  {text}" for title, text in rows.items() if text]
    return "\n".join([*([_curve(name, values, history.series(val))] if len(values) > 1 else []), *table])


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _curve(name: str, losses: Mapping[int, float], val_losses: Mapping[int, float]) -> str:
    # The mean of each column, since a long run's noise would fill the whole chart.
    columns = np.array_split(np.array(list(losses.items())), min(len(losses), 2 * _WIDTH))
    steps, means = np.array([column.mean(axis=0) for column in columns]).T.tolist()
    low, high = min(*means, *val_losses.values()), max(*means, *val_losses.values())
    figure = plotille.Figure()
    figure.width, figure.height, figure.origin = _WIDTH, _HEIGHT, False
    figure.x_label, figure.y_label = "step", name
    figure.x_ticks_fkt = lambda step, _: round(step)
    figure.y_ticks_fkt = lambda loss, _: f"{loss:.4g}"
    # Whole steps at the ticks, one every ten columns; the upper limits are exclusive.
    ticks = _WIDTH // 10
    figure.set_x_limits(0, math.ceil(max(losses) / ticks) * ticks + 0.01)
    figure.set_y_limits(low, high + 0.01 * (high - low or max(1.0, abs(high))))
    figure.plot(steps, means)
    figure.scatter(list(val_losses), list(val_losses.values()), marker="o")
    return str(figure.show())
