"""Trainers timed from outside, one at a time. Each is a process that appends a line to a file as each step ends."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from harness import Line

_POLL_S = 0.05
_REFERENCE_PASS = "Reference: scoring", "Reference: done"


@dataclass
class Run:
    ends: list[float] = field(default_factory=list)  # of each step, in seconds since the command began
    lines: list[Line] = field(default_factory=list)
    marks: dict[str, float] = field(default_factory=dict)
    peak_gib: float = 0.0  # resident, of its largest process


@dataclass
class Runner:
    """`{out}` in the command is a new folder, whose logs/metrics.jsonl gets the lines. `{cold}` is another."""

    name: str
    command: Sequence[object]
    threads: int
    variables: Mapping[str, str]
    steps: int
    warm: int  # steps that are not timed
    runs: list[Run] = field(default_factory=list)

    def run(self) -> None:
        with TemporaryDirectory() as held, Path(held, "log").open("w") as log:

            def placed(text: object) -> str:
                return str(text).replace("{out}", f"{held}/out").replace("{cold}", f"{held}/cache")

            own = {"OMP_NUM_THREADS": self.threads, **self.variables}
            variables = os.environ | {name: placed(value) for name, value in own.items()}
            command = list(map(placed, self.command))
            with subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
                try:
                    self.runs.append(self._watch(process, Path(held)))
                finally:
                    process.terminate()
        steps = ", ".join(f"{end - start:.1f}" for start, end in pairwise([0, *self.runs[-1].ends]))
        print(f"  {self.name}: {steps} s", file=sys.stderr)

    def timed(self) -> list[float]:
        return [end - start for run in self.runs for start, end in pairwise(run.ends[self.warm - 1 :])]

    def seconds(self) -> float:
        """The mean timed step, with its share of a reference pass that came before all the steps."""
        start, stop = (statistics.mean(run.marks.get(mark, 0) for run in self.runs) for mark in _REFERENCE_PASS)
        return statistics.mean(self.timed()) + (stop - start) / self.steps

    def peak_gib(self) -> float:
        return max(run.peak_gib for run in self.runs)

    def flops(self) -> float:
        """tune's own count for the mean timed step and rank, which a test holds to torch's FLOP counter."""
        lines = self.runs[0].lines[self.warm :]
        return statistics.mean(line["tflops_per_gpu"] * 1e12 * line["step_time_s"] for line in lines)

    def _watch(self, process: subprocess.Popen[bytes], folder: Path) -> Run:
        run, began = Run(), time.perf_counter()
        while len(run.ends) < self.steps:
            if len(lines := _read(folder / "out/logs/metrics.jsonl").split("\n")[:-1]) > len(run.ends):
                run.lines.append(json.loads(lines[len(run.ends)]))
                run.ends.append(time.perf_counter() - began)
                continue
            if process.poll() is not None:
                raise RuntimeError(f"{self.name} ended early:\n{_read(folder / 'log')[-4000:]}")
            for mark in () if run.ends else _REFERENCE_PASS:
                if mark in _read(folder / "log"):
                    run.marks.setdefault(mark, time.perf_counter() - began)
            time.sleep(_POLL_S)
        pids = [process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))]
        statuses = "".join(_read(Path(f"/proc/{pid}/status")) for pid in pids)
        run.peak_gib = max(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) / 2**20
        return run


def _read(path: Path) -> str:
    with suppress(FileNotFoundError, ProcessLookupError):
        return path.read_text(errors="replace")
    return ""


def race(runners: Sequence[Runner], between: Callable[[], object] = lambda: None) -> None:
    """The first runs again at the end, so that a steady drift in the machine's speed cancels."""
    for runner in [*runners, runners[0]]:
        runner.run()
        between()
