"""The private folder through which a node's launcher and its workers talk, or a Python call and its job."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuner.config.environment import Environment, reveal
from tuner.config.schema import Recipe
from tuner.config.tree import Node
from tuner.core.process import Policy
from tuner.launch.events import caller_folder
from tuner.launch.exit_status import ExitStatus

_VARIABLE = "\0%s\0"  # stands for a variable's value in a message's file; unlike a reference, no message spells it


@dataclass(frozen=True)
class JobRequest:
    """What a command or a Python call asks for."""

    tree: Node
    flags: dict[str, str]  # torchrun's; none for one process
    recipe: Recipe | str | None  # None: the one that the config implies
    smoke: bool = False
    started: float | None = None  # the time from which max_time counts; None: when this process began
    must_train: bool = False


@dataclass(frozen=True)
class JobSpec:
    recipe: Recipe
    tree: Node  # read once, by the launcher: the file may be a pipe, or be edited while the workers start
    launcher_pid: int
    divide_threads: bool
    may_restart: bool
    policy: Policy
    smoke: bool = False


@dataclass(frozen=True)
class Worker:
    pid: int
    rank: int
    local_size: int
    node: int
    nodes: int
    store: tuple[str, int]
    attempt: int
    ending: ExitStatus | None = None

    @classmethod
    def from_torchrun(cls) -> "Worker":
        names = ["RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_PORT"]
        rank, local_size, node, nodes, port = (int(os.environ[name]) for name in names)
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        return cls(os.getpid(), rank, local_size, node, nodes, (os.environ["MASTER_ADDR"], port), attempt)


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write_job(self, job: JobSpec) -> None:
        self._write("job", job)

    def read_job(self) -> JobSpec:
        return pickle.loads((self.path / "job").read_bytes())

    def write_request(self, request: JobRequest) -> None:
        self._write("request", request)

    def take_request(self) -> JobRequest:
        """The file is removed, since a caller that is killed leaves the folder behind."""
        request = pickle.loads((self.path / "request").read_bytes())
        (self.path / "request").unlink()
        return request

    def write_result(self, result: Any) -> None:
        self._write("result", result)

    def read_result(self) -> Any:
        """None if the job returned nothing."""
        path = self.path / "result"
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def report(self, worker: Worker, environment: Environment | None = None) -> None:
        if environment:
            worker = _with_message(worker, lambda message: environment.conceal(message, _VARIABLE))
        self._write(f"{worker.pid}.worker", worker)

    def workers(self) -> list[Worker]:
        reported = (pickle.loads(file.read_bytes()) for file in self.path.glob("*.worker"))
        return [_with_message(worker, lambda message: reveal(message, _VARIABLE)) for worker in reported]

    def forget(self, worker: Worker) -> None:
        (self.path / f"{worker.pid}.worker").unlink()

    def _write(self, name: str, value: Any) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_bytes(pickle.dumps(value))
        partial.replace(self.path / name)


def return_to_caller(result: Any) -> None:
    """Hand a value to the Python call that started this job. Rank 0 only."""
    folder = caller_folder()
    assert folder is not None
    JobFolder(folder).write_result(result)


def _with_message(worker: Worker, change: Callable[[str], str]) -> Worker:
    if worker.ending is None:
        return worker
    return replace(worker, ending=replace(worker.ending, message=change(worker.ending.message)))
