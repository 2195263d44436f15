"""TensorBoard, Weights & Biases and MLflow. Rank 0 only. One that fails or hangs is dropped, and the run goes on."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from queue import SimpleQueue
from typing import Any, NamedTuple

from tuner.config import Config
from tuner.config.writer import dump, for_loggers
from tuner.errors import Stopped, UserError
from tuner.run.output.run_folder import RunFolder

log = logging.getLogger("tuner")

_START_TIMEOUT_S = {"tensorboard": 120.0, "wandb": 120.0, "mlflow": 25.0}  # wandb gives up by itself after 90
_CLOSE_TIMEOUT_S = 15.0  # for all loggers together


class _Record(NamedTuple):
    step: int
    values: Mapping[str, float]
    time: float


Send = Callable[[Sequence[_Record]], object]


class Loggers:
    def __init__(self) -> None:
        self._threads: list[_LoggerThread] = []

    @contextmanager
    def opened(self, cfg: Config, folder: RunFolder, run_id: str, step: int) -> Iterator[None]:
        """Every launch of a run continues one record in each logger, from `step`."""
        ending = None
        try:
            for name in cfg.metric_logger.names if cfg.metric_logger else []:
                self._start(name, _OPENERS[name](cfg, folder, run_id, step), cfg.describe("metric_logger.name"))
            yield
        except BaseException as error:
            ending = error
            raise
        finally:
            self._close(ending, folder)

    def send(self, step: int, values: Mapping[str, Any]) -> None:
        """Never waits."""
        numbers = {key: float(value) for key, value in values.items() if key != "step" and value is not None}
        for thread in self._threads:
            thread.queue.put(_Record(step, numbers, time.time()))

    def _start(self, name: str, session: AbstractContextManager[Send], setting: str) -> None:
        if find_spec(name) is None:
            raise UserError(
                f"{setting}, but {name} is not installed.\n"
                f"Install it with `pip install {name}`, or set metric_logger=null."
            )
        thread = _LoggerThread(name, session)
        try:
            import_module(name)  # here, so that a slow disk does not count as a server that is down
            thread.open(_START_TIMEOUT_S[name])
        except Exception as error:
            raise UserError(
                f"{setting}, but {name} did not start: {_without_login(error)}\nSet it up, or set metric_logger=null."
            ) from error
        self._threads.append(thread)

    def _close(self, ending: BaseException | None, folder: RunFolder) -> None:
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for thread in self._threads:
            thread.close(ending)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning(
                    f"{thread.name} has not answered for {_CLOSE_TIMEOUT_S:g} s, so its record may lack the last "
                    f"steps. {folder.metrics} has them all."
                )


class _LoggerThread(threading.Thread):
    """Makes every call to one logger's library. It is a daemon, so a call that hangs holds up no step and no exit."""

    def __init__(self, name: str, session: AbstractContextManager[Send]) -> None:
        super().__init__(name=name, daemon=True)
        self.queue: SimpleQueue[_Record | None] = SimpleQueue()  # None closes the session
        self._session = session
        self._opened = threading.Event()
        self._open_error: Exception | None = None
        self._ending: BaseException | None = None

    def open(self, timeout: float) -> None:
        self.start()
        if not self._opened.wait(timeout):
            self.close(error := TimeoutError(f"it gave no answer in {timeout:g} s"))
            raise error
        if self._open_error:
            raise self._open_error

    def close(self, ending: BaseException | None) -> None:
        """Send what is queued, then record how the run ended."""
        self._ending = ending
        self.queue.put(None)

    def run(self) -> None:
        try:
            send = self._session.__enter__()
        except Exception as error:
            self._open_error = error
            return
        finally:
            self._opened.set()
        self._send_until_closed(send)
        try:
            self._session.__exit__(type(self._ending) if self._ending else None, self._ending, None)
        except Exception as error:
            log.warning(f"{self.name} did not close cleanly: {_without_login(error)}")

    def _send_until_closed(self, send: Send) -> None:
        """All that is waiting goes in one call, so that a slow server keeps up with fast steps."""
        failed = closed = False
        while not closed:
            waiting = [self.queue.get()]
            waiting += [self.queue.get() for _ in range(self.queue.qsize())]
            records, closed = [each for each in waiting if each is not None], None in waiting
            if records and not failed:
                try:
                    send(records)
                except Exception as error:
                    failed = True
                    log.warning(
                        f"{self.name} failed, and gets no more metrics from this launch: {_without_login(error)}"
                    )


def _without_login(error: Exception) -> str:
    """A server's address may hold a password."""
    return re.sub(r"(?<=://)[^/\s]+@", "", str(error))


@contextmanager
def _tensorboard(cfg: Config, folder: RunFolder, run_id: str, step: int) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(records: Sequence[_Record]) -> None:
        for record in records:
            for key, value in record.values.items():
                writer.add_scalar(key, value, record.step, record.time)

    # The purge hides what an earlier launch logged after the checkpoint.
    with SummaryWriter(str(folder.logs / "tensorboard"), purge_step=step + 1 if step else 0, flush_secs=5) as writer:
        writer.add_text("config", "".join(f"    {line}\n" for line in dump(for_loggers(cfg)).splitlines()), step)
        yield send


@contextmanager
def _wandb(cfg: Config, folder: RunFolder, run_id: str, step: int) -> Iterator[Send]:
    import wandb

    project, name = _names(cfg, folder)
    folder.logs.mkdir(exist_ok=True)
    # Its machine report holds the command line, where an override may spell a token.
    settings = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False, quiet=True)
    settings.finish_timeout = 0.75 * _CLOSE_TIMEOUT_S  # or its exit hook would wait for ever on a server that is down
    options: dict[str, Any] = {"project": project, "name": name, "id": run_id, "resume": "allow", "dir": folder.logs}
    assert cfg.metric_logger is not None
    run = wandb.init(**options | cfg.metric_logger.wandb_options, settings=settings)
    exit_code = 1
    try:
        run.config.update(for_loggers(cfg), allow_val_change=True)
        # W&B's own step never goes back, as ours does after a kill.
        run.define_metric("*", step_metric="step")
        yield lambda records: [run.log({**record.values, "step": record.step}) for record in records]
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
        store = (folder.logs / "mlflow").resolve()
        # A mirror keeps no empty folders, and MLflow does not find a run that lacks one of these.
        for run, part in product(store.glob("[0-9]*/*/meta.yaml"), ("artifacts", "metrics", "params")):
            run.with_name(part).mkdir(exist_ok=True)
        uri = store.as_uri()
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
        params = [Param(key, str(value)[:500]) for key, value in _flat(for_loggers(cfg))]
        client.log_batch(ours, params=params, synchronous=True)

    def send(records: Sequence[_Record]) -> None:
        metrics = [Metric(*item, int(each.time * 1000), each.step) for each in records for item in each.values.items()]
        client.log_batch(ours, metrics, synchronous=True)  # MLflow's own queue would be waited for at exit

    status = "FAILED"
    try:
        yield send
        status = "FINISHED"
    except Stopped:
        status = "KILLED"
        raise
    finally:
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
