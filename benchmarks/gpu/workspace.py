"""What a case works with: random models, scratch folders, and processes that end by the deadline.

This process imports no torch. Each piece of work gets a process of its own, which gives the GPU's memory back.
"""

import json
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from benchmarks.gpu.results import ROOT, Machine

T = TypeVar("T")
END_TOKEN = 257  # of the random models' tokenizer
_TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 301}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_PRELOAD = ["torch._dynamo", "tuner._public", "transformers.models.llama.modeling_llama", "peft"]


class Model(NamedTuple):
    """A bundled config's model, with random weights."""

    hub_id: str
    changes: tuple[tuple[str, Any], ...] = ()  # to its config.json

    def with_config(self, **changes: Any) -> "Model":
        return self._replace(changes=tuple((dict(self.changes) | changes).items()))


@dataclass(frozen=True)
class Workspace:
    device: str
    scratch: Path
    log: Path
    deadline: float  # by time.monotonic
    stopped: threading.Event = field(default_factory=threading.Event)
    _locks: dict[Model, threading.Lock] = field(default_factory=dict)
    _models: dict[Model, Path] = field(default_factory=dict)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def folder_of(self, model: Model) -> Path:
        """Written once for all cases. On CPU, every model is tiny."""
        if self.device == "cpu":
            model = Model(model.hub_id).with_config(**_TINY)
        with self._locks.setdefault(model, threading.Lock()):
            if model not in self._models:
                self._models[model] = self.call(_write_model, model, self.new_folder())
        return self._models[model]

    def tune(self, *arguments: object, status: int = 0) -> str:
        """The command's standard output."""
        words, output = [str(each) for each in arguments], self.new_folder() / "stdout"
        with self.log.open("a") as log:
            print("$ tune", *words, file=log)
        if (found := self._run(_tune, (words,), output)) != status:
            raise RuntimeError(f"tune {words[0]} ended with status {found}, not {status}")
        return output.read_text()

    def call(self, function: Callable[..., T], *args: object) -> T:
        """A module-level function's result."""
        result = self.new_folder() / "result"
        status = self._run(_call, (function, args, result), self.log)
        if not result.exists():
            raise RuntimeError(f"{function.__name__} ended with status {status}")
        value = pickle.loads(result.read_bytes())
        if isinstance(value, RuntimeError):
            raise value
        return value

    def _run(self, target: Callable[..., int], args: tuple[object, ...], output: Path) -> int | None:
        # Forking spares the imports, but CUDA fails in the child of a process in which some import has touched it.
        context = multiprocessing.get_context("spawn" if self.device == "cuda" else "forkserver")
        context.set_forkserver_preload(_PRELOAD)
        variables = {"HF_HUB_OFFLINE": "1", "TUNE_CACHE_DIR": str(self.scratch / "cache")}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables["OMP_NUM_THREADS"] = "4" if self.device == "cuda" else "1"
        os.environ.update(variables)
        process = context.Process(target=_main, args=(target, args, output, self.log))  # type: ignore[attr-defined]
        self._check_time()
        process.start()
        try:
            while process.is_alive():
                self._check_time()
                process.join(0.2)
        finally:
            if process.is_alive():
                _kill_with_children(process.pid)
                process.join()
        if output != self.log:
            with self.log.open("a") as log:
                log.write(output.read_text())
        return process.exitcode

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline or self.stopped.is_set():
            raise TimeoutError


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise RuntimeError(otherwise)


def write_rows(path: Path, rows: Iterable[object]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics_of(run: Path) -> list[dict[str, Any]]:
    """A line for each training step."""
    lines = map(json.loads, (run / "logs" / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


def train_without_export(settings: list[str]) -> None:
    """For `Workspace.call`. Writing a large model would take longer than the steps that are measured."""
    from unittest.mock import patch

    from tuner.run.run import Run

    with patch.object(Run, "export"):
        status = _tune(["run", *settings, "save_at_end=false", "save_every_n_minutes=null"])
    require(status == 0, f"tune run ended with status {status}")


def describe_machine(device: str) -> Machine:
    require(bool(find_spec("torch")), f"{sys.executable} has no torch. Name a Python that has it: make gpu PYTHON=...")
    import torch

    software = f"torch {torch.__version__}, Python {sys.version_info.major}.{sys.version_info.minor}"
    if device == "cpu":
        return Machine("CPU", gpus=0, gib=0, software=software)
    require(torch.cuda.is_available(), f"torch {torch.__version__} finds no GPU. --device cpu needs none.")
    gpu = torch.cuda.get_device_properties(0)
    return Machine(gpu.name, torch.cuda.device_count(), gpu.total_memory / 2**30, software)


def _write_model(model: Model, folder: Path) -> Path:
    from benchmarks.random_model import write_random_model

    return write_random_model(model.hub_id, folder, **dict(model.changes), bos_token_id=None, eos_token_id=END_TOKEN)


def _main(target: Callable[..., int], args: tuple[object, ...], output: Path, log: Path) -> None:
    for descriptor, path in [(1, output), (2, log)]:
        with path.open("a") as file:
            os.dup2(file.fileno(), descriptor)
    sys.exit(target(*args))


def _tune(arguments: list[str]) -> int:
    from tuner.cli.main import main

    sys.argv = ["tune", *arguments]  # so that it sets the process up as the command does
    return main()


def _call(function: Callable[..., object], args: tuple[object, ...], result: Path) -> int:
    try:
        value = function(*args)
    except Exception as error:
        traceback.print_exc()
        value = RuntimeError(str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}")
    result.write_bytes(pickle.dumps(value))
    return 0


def _kill_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
