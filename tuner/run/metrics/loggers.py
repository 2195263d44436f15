"""TensorBoard, Weights & Biases and MLflow. Rank 0 only. One that fails is dropped, and the run goes on."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner.config import Config, to_dict, to_yaml
from tuner.errors import Stopped, UserError
from tuner.run.output.run_folder import RunFolder

log = logging.getLogger("tuner")

Send = Callable[[int, Mapping[str, float]], object]


class Loggers:
    def __init__(self) -> None:
        self._senders: dict[str, Send] = {}

    @contextmanager
    def opened(self, cfg: Config, folder: RunFolder, run_id: str, step: int) -> Iterator[None]:
        """Every launch of a run continues one record in each tracker, from `step`."""
        with ExitStack() as stack:
            for name in cfg.metric_logger.names if cfg.metric_logger else []:
                if find_spec(name) is None:
                    raise UserError(
                        f"{cfg.describe('metric_logger.name')}, but {name} is not installed.\n"
                        f"Install it with `pip install {name}`, or set metric_logger=null."
                    )
                tracker = _OPENERS[name](cfg, folder, run_id, step)
                try:
                    self._senders[name] = tracker.__enter__()
                except Exception as error:
                    raise UserError(
                        f"{cfg.describe('metric_logger.name')}, but {name} did not start: {_without_login(error)}\n"
                        "Set it up, or set metric_logger=null."
                    ) from error
                stack.push(_forgiving_exit(name, tracker))
            yield

    def send(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {key: float(value) for key, value in values.items() if key != "step" and value is not None}
        for name, send in list(self._senders.items()):
            try:
                send(step, numbers)
            except Exception as error:
                del self._senders[name]
                log.warning(f"{name} failed, and gets no more metrics from this launch: {_without_login(error)}")


def _without_login(error: Exception) -> str:
    """A server's address may hold a password."""
    return re.sub(r"(?<=://)[^/\s]+@", "", str(error))


def _forgiving_exit(name: str, tracker: AbstractContextManager[Send]) -> Callable[..., None]:
    def close(*ending: Any) -> None:
        try:
            tracker.__exit__(*ending)
        except Exception as error:
            log.warning(f"{name} did not close cleanly: {_without_login(error)}")

    return close


@contextmanager
def _tensorboard(cfg: Config, folder: RunFolder, run_id: str, step: int) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    # The purge hides what an earlier launch logged after the checkpoint.
    with SummaryWriter(str(folder.logs / "tensorboard"), purge_step=step + 1 if step else 0, flush_secs=5) as writer:
        writer.add_text("config", "".join(f"    {line}\n" for line in to_yaml(cfg).splitlines()), step)
        yield send


@contextmanager
def _wandb(cfg: Config, folder: RunFolder, run_id: str, step: int) -> Iterator[Send]:
    import wandb

    project, name = _names(cfg, folder)
    folder.logs.mkdir(exist_ok=True)
    # Its machine report holds the command line, where an override may spell a token.
    settings = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False, quiet=True)
    options: dict[str, Any] = {"project": project, "name": name, "id": run_id, "resume": "allow", "dir": folder.logs}
    assert cfg.metric_logger is not None
    run = wandb.init(**options | cfg.metric_logger.wandb_options, settings=settings)
    exit_code = 1
    try:
        run.config.update(to_dict(cfg), allow_val_change=True)
        # W&B's own step never goes back, as ours does after a kill.
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log({**values, "step": step})
        exit_code = 0
    except Stopped:
        exit_code = 0
        raise
    finally:
        run.finish(exit_code)


@contextmanager
def _mlflow(cfg: Config, folder: RunFolder, run_id: str, step: int) -> Iterator[Send]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    assert cfg.metric_logger is not None
    uri = cfg.metric_logger.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        uri = Path(folder.logs / "mlflow").resolve().as_uri()
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient(uri)
    project, name = _names(cfg, folder)
    experiment = client.get_experiment_by_name(project)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(project)
    if earlier := client.search_runs([experiment_id], f"tags.tune_run = '{run_id}'"):
        ours = earlier[0].info.run_id
        client.update_run(ours, status="RUNNING")
    else:
        ours = client.create_run(experiment_id, tags={"tune_run": run_id}, run_name=name).info.run_id
        client.log_batch(ours, params=[Param(key, str(value)[:500]) for key, value in _flat(to_dict(cfg))])

    def send(step: int, values: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        sending.append(client.log_batch(ours, [Metric(*item, now, step) for item in values.items()], synchronous=False))

    sending: list[Any] = []
    status = "FAILED"
    try:
        yield send
        status = "FINISHED"
    except Stopped:
        status = "KILLED"
        raise
    finally:
        for operation in sending:
            operation.wait()
        client.set_terminated(ours, status)


def _names(cfg: Config, folder: RunFolder) -> tuple[str, str]:
    assert cfg.metric_logger is not None
    return cfg.metric_logger.project or "tune", cfg.metric_logger.run_name or folder.root.resolve().name


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key != "tensor_parallel_plan":  # its patterns are not valid names there
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


_OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
