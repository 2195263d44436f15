"""Trainers timed from outside. Each is a process that appends a line to a file as each step ends."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from harness import STEPS, WARM_STEPS, Line

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
_POLL_S = 0.05
_REFERENCE_PASS = "Reference: scoring", "Reference: done"


@dataclass
class Run:
    """Its times are seconds that the command has run for. Pauses don't count."""

    ends: list[float] = field(default_factory=list)  # of each step
    lines: list[Line] = field(default_factory=list)
    marks: dict[str, float] = field(default_factory=dict)  # when its log first held each of _REFERENCE_PASS
    peak_gib: float = 0.0  # resident, of its largest process


@dataclass
class Runner:
    """A command, which runs in an empty folder and writes its lines to out/logs/metrics.jsonl there.

    So the paths that it reads must be absolute, and a cache with a relative path starts empty.
    """

    name: str
    command: Sequence[object]
    variables: Mapping[str, object] = field(default_factory=dict)
    steps: int = STEPS
    warm: int = WARM_STEPS  # steps that are not timed
    runs: list[Run] = field(default_factory=list)

    def run(self) -> Run:
        """Alone, without a pause. It is killed after its last step, so it saves nothing."""
        with self.started() as process:
            process.take_steps(self.steps)
        return self.runs[-1]

    @contextmanager
    def started(self) -> Iterator["_Process"]:
        with TemporaryDirectory() as folder:
            process = _Process(self, Path(folder))
            try:
                yield process
            finally:
                process.kill()
        self.runs.append(process.run)
        steps = ", ".join(f"{end - start:.1f}" for start, end in pairwise([0, *process.run.ends]))
        print(f"  {self.name}: {steps} s", file=sys.stderr)

    def timed(self) -> list[float]:
        return [end - start for run in self.runs for start, end in pairwise(run.ends[self.warm - 1 :])]

    def seconds(self) -> float:
        """The mean timed step, with its share of a reference pass that came before all the steps."""
        start, stop = (statistics.mean(run.marks.get(mark, 0) for run in self.runs) for mark in _REFERENCE_PASS)
        return statistics.mean(self.timed()) + (stop - start) / self.steps

    def tokens_per_second(self) -> float:
        """Over the timed steps, where the lines count tokens."""
        return sum(line["tokens"] for run in self.runs for line in run.lines[self.warm :]) / sum(self.timed())

    def peak_gib(self) -> float:
        return max(run.peak_gib for run in self.runs)

    def flops(self) -> float:
        """tune's own count for the mean timed step and rank, which a test holds to torch's FLOP counter."""
        lines = self.runs[0].lines[self.warm :]
        return statistics.mean(line["tflops_per_gpu"] * 1e12 * line["step_time_s"] for line in lines)

    def loss_difference(self, other: "Runner") -> float:
        """The largest, between two runners of tune."""
        steps = zip(self.runs[0].lines, other.runs[0].lines, strict=True)
        return max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in steps)


def tune_runner(
    arguments: Sequence[object],
    *,
    name: str = "tune",
    steps: int = STEPS,
    warm: int = WARM_STEPS,
    variables: Mapping[str, object] | None = None,
    checkout: Path = THIS_CHECKOUT,
) -> Runner:
    """`tune run ARGUMENTS`, with the code in `checkout`."""
    command = [sys.executable, "-m", "tuner", "run", *arguments, "output_dir=out"]
    return Runner(name, command, {"PYTHONPATH": checkout, **(variables or {})}, steps, warm)


def race(runners: Sequence[Runner], between: Callable[[], object] = lambda: None) -> None:
    """The runners take turns, a step each, while the others are paused. So all meet the machine's changes of speed.

    All are in memory at once, and time the same number of steps. `between` is called after each round.
    """
    with ExitStack() as stack:
        processes = []
        for runner in reversed(runners):  # tune starts last: it might take a peer's long compilation for a hang
            processes.append(stack.enter_context(runner.started()))
            processes[-1].take_steps(runner.warm)
        for _ in range(runners[0].steps - runners[0].warm):
            processes.reverse()  # so that a steady drift cancels
            for process in processes:
                process.take_steps(1)
            between()


class _Process:
    """A runner's command and its children. They run only during `take_steps`, apart from their first moment."""

    def __init__(self, runner: Runner, folder: Path) -> None:
        self.run = Run()
        self._name, self._folder = runner.name, folder
        self._seconds = 0.0
        variables = os.environ | {name: str(value) for name, value in runner.variables.items()}
        with (folder / "log").open("w") as log:
            self._root = subprocess.Popen(
                list(map(str, runner.command)),
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def take_steps(self, count: int) -> None:
        last_step = len(self.run.ends) + count
        self._send(signal.SIGCONT)
        began = time.perf_counter() - self._seconds
        while len(self.run.ends) < last_step:
            has_ended = self._root.poll() is not None
            if not self._note_progress(time.perf_counter() - began):
                if has_ended:
                    log = _read(self._folder / "log")[-4000:]
                    raise RuntimeError(f"{self._name} ended early, with status {self._root.returncode}:\n{log}")
                time.sleep(_POLL_S)
        paused = self._send(signal.SIGSTOP)
        self._seconds = time.perf_counter() - began
        statuses = "".join(_read(Path(f"/proc/{process.pid}/status")) for process in paused)
        self.run.peak_gib = max(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)), default=0) / 2**20

    def kill(self) -> None:
        killed = self._send(signal.SIGKILL)
        self._root.wait()
        psutil.wait_procs(killed, timeout=2)  # for their memory to be free

    def _note_progress(self, seconds: float) -> bool:
        """Whether another step has ended."""
        run = self.run
        if not run.ends:
            log = _read(self._folder / "log")
            run.marks = {mark: seconds for mark in _REFERENCE_PASS if mark in log} | run.marks
        lines = _read(self._folder / "out/logs/metrics.jsonl").split("\n")[:-1]
        if len(lines) == len(run.ends):
            return False
        run.lines.append(json.loads(lines[len(run.ends)]))
        run.ends.append(seconds)
        return True

    def _send(self, signal_number: int) -> list[psutil.Process]:
        """To each process by its id, because torchrun gives its workers process groups of their own."""
        if self._root.poll() is not None:
            return []
        root = psutil.Process(self._root.pid)
        processes = [root, *root.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
        return processes


def _read(path: Path) -> str:
    with suppress(FileNotFoundError, ProcessLookupError):
        return path.read_text(errors="replace")
    return ""
