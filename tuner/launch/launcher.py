"""Runs one node's share of a job under torchrun, relays signals to it, and finds the one reason that it ended."""

import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from tuner.core.process import stop_signals
from tuner.launch.console import say
from tuner.launch.exit_status import ExitStatus, Kind, cause_among, died, interrupted
from tuner.launch.heartbeat import Peers
from tuner.launch.job_folder import JobFolder, JobSpec, Worker
from tuner.launch.torchrun import Agent

_TICK_S = 0.1
_GRACE_S = 10  # after one rank fails, for the others to finish a save that is under way and close their logs
_REAPING_S = 10


def launch(job: JobSpec, flags: dict[str, str]) -> ExitStatus:
    with tempfile.TemporaryDirectory(prefix="tune-", ignore_cleanup_errors=True) as path:
        folder = JobFolder(Path(path))
        folder.write_job(job)
        launcher = _Launcher(folder, Agent(flags, folder.path), job.may_restart)
        try:
            return launcher.watch()
        finally:
            _kill(child.pid for child in psutil.Process().children())


class _Launcher:
    def __init__(self, folder: JobFolder, agent: Agent, may_restart: bool) -> None:
        self.folder = folder
        self.agent = agent
        self.may_restart = may_restart
        self.peers: Peers | None = None
        self.signals: list[int] = []
        self.relayed = 0
        self.workers: list[Worker] = []

    def watch(self) -> ExitStatus:
        for number in stop_signals():
            signal.signal(number, self._note_signal)
        self.agent.start()
        ending = self._watch_attempt()
        while self.may_restart and self._restarts_after(ending):
            say(f"{ending.message}\nStarting again.")
            ending = self._watch_attempt()
        if self.peers:
            self.peers.mine = (ending, True)
            self.peers.leave()
        return ending

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.signals.append(number)

    def _watch_attempt(self) -> ExitStatus:
        deadline = float("inf")
        while True:
            endings, over = self._local_endings()
            if self.peers is None and self.workers and self.workers[0].nodes > 1 and not self.may_restart:
                self.peers = Peers(self.workers[0])
                self.peers.start()
            if self.peers:
                self.peers.mine = (cause_among(endings) if endings else None, over)
                over = over and self.peers.all_over()
                endings += self.peers.endings()
            for ending in endings:
                if not ending.orderly:
                    deadline = min(deadline, time.monotonic() + (0 if ending.kind > Kind.FAILED else _GRACE_S))
            if over or time.monotonic() >= deadline:
                return cause_among(endings)
            time.sleep(_TICK_S)

    def _local_endings(self) -> tuple[list[ExitStatus], bool]:
        """This node's endings so far, and whether it is over."""
        # In this order, so that a worker which reports and exits in between is not taken for dead.
        agent_over = not self.agent.is_alive()
        gone = {worker.pid for worker in self.folder.workers() if not _is_running(worker.pid)}
        workers = self.workers = self.folder.workers()
        if not workers or len(workers) < workers[0].local_size:
            if self.signals or agent_over:
                return [interrupted(self.signals[0]) if self.signals else self.agent.ending()], True
            return [], False

        self._relay_signals()
        endings = [worker.ending for worker in workers if worker.ending]
        # To restart after a crash, torchrun ends the other workers itself.
        restarting = self.may_restart and any(ending.kind == Kind.CRASHED for ending in endings)
        dead = [worker for worker in workers if worker.pid in gone and worker.ending is None]
        if dead and not restarting:
            return [self._death_among(dead)], True
        return endings, len(gone) == len(workers)

    def _relay_signals(self) -> None:
        for number in self.signals[self.relayed :]:
            self.relayed += 1
            for worker in self.workers:
                if worker.ending is None:
                    with suppress(ProcessLookupError):
                        os.kill(worker.pid, number)

    def _death_among(self, dead: list[Worker]) -> ExitStatus:
        """torchrun tells the exit codes only once every worker is gone, and a hung one ignores its SIGTERM."""
        _kill(worker.pid for worker in self.workers)
        deadline = time.monotonic() + _REAPING_S
        while self._is_between_attempts() and time.monotonic() < deadline:
            time.sleep(_TICK_S)
        codes = self.agent.exit_codes()
        # On one rank's death torchrun sends SIGTERM to the rest, and those deaths explain nothing.
        first = min(dead, key=lambda worker: (codes.get(worker.pid) == -signal.SIGTERM, worker.rank))
        where = f" on {socket.gethostname()}" if first.nodes > 1 else ""
        return died(f"rank {first.rank}{where}", codes.get(first.pid))

    def _restarts_after(self, ending: ExitStatus) -> bool:
        """Wait until torchrun has started new workers, or has given up."""
        if self.signals or ending.kind == Kind.FAILED:
            return False
        _kill(worker.pid for worker in self.workers if _is_running(worker.pid))
        while self._is_between_attempts() and not self.signals:
            time.sleep(_TICK_S)
        for worker in self.workers:
            self.folder.forget(worker)
        return self.agent.is_alive() and not self.signals

    def _is_between_attempts(self) -> bool:
        return self.agent.is_alive() and len(self.folder.workers()) == len(self.workers)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill(pids: Iterable[int]) -> None:
    """Each worker leads a process group, which also has whatever it started."""
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
