"""Running cases side by side as far as the GPU's memory allows. No case's failure stops another."""

import math
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from benchmarks.gpu.results import Finding, Machine, Outcome
from benchmarks.gpu.workspace import Model, Workspace

ALONE = math.inf  # as a case's `gib`: it is timed, so nothing else may run
_SHARED_TIME = 0.45  # of the whole, where timed cases follow


@dataclass(frozen=True)
class Case:
    name: str  # PART/CASE
    run: Callable[..., Finding]
    model: Model | None
    gib: float  # of the first GPU, roughly
    gpus: int = 1
    in_cpu_mode: bool = False


def run_cases(cases: Sequence[Case], workspace: Workspace, machine: Machine, report: Callable[[Outcome], None]) -> None:
    runnable = []
    for case in cases:
        if workspace.device == "cuda" and case.gpus > machine.gpus:
            report(Outcome(case.name, "skipped", f"needs {case.gpus} GPUs"))
        else:
            runnable.append(case)
    shared_deadline = workspace.deadline
    if workspace.device == "cuda" and any(case.gib == ALONE for case in runnable):
        shared_deadline -= (1 - _SHARED_TIME) * (workspace.deadline - time.monotonic())

    running: dict[Future[Outcome], Case] = {}

    def finish_some() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            del running[future]
            report(future.result())

    with ThreadPoolExecutor(2 * len(cases)) as pool:
        try:
            if workspace.device == "cuda":  # a large model takes a while to write, so that starts at once
                for model in {case.model for case in runnable if case.model}:
                    pool.submit(workspace.folder_of, model)
            for case in runnable:
                while running and case.gib + sum(other.gib for other in running.values()) > machine.gib:
                    finish_some()
                deadline = workspace.deadline if case.gib == ALONE else shared_deadline
                log = workspace.log.with_name(case.name.replace("/", "-") + ".log")
                running[pool.submit(_outcome_of, case, replace(workspace, log=log, deadline=deadline))] = case
            while running:
                finish_some()
        finally:
            workspace.stopped.set()  # after Ctrl-C, each thread ends its process


def _outcome_of(case: Case, workspace: Workspace) -> Outcome:
    started = time.monotonic()
    try:
        finding = case.run(workspace, workspace.folder_of(case.model)) if case.model else case.run(workspace)
    except TimeoutError:
        return Outcome(case.name, "out of time", "choose it alone, or raise --minutes", time.monotonic() - started)
    except Exception as error:
        with workspace.log.open("a") as log:
            traceback.print_exc(file=log)
        return Outcome(case.name, "failed", str(error).partition("\n")[0] or repr(error), time.monotonic() - started)
    return Outcome(case.name, "passed", finding.summary, time.monotonic() - started, finding.figures)
