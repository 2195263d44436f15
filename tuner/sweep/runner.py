"""Launches a sweep's runs one after another, each in a process of its own, and notes how they ended."""

import logging
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import filelock

from tuner.api.child_process import OUT_OF_TIME, SignalRelay
from tuner.config.run_checks import seconds
from tuner.core import atomic_files
from tuner.core.terminal import printable
from tuner.errors import RunError, Stopped, UserError, stopped_without_progress
from tuner.launch.console import say
from tuner.launch.exit_status import ExitStatus, Kind
from tuner.launch.job_folder import JobRequest
from tuner.run.output.sweep_folder import SweepFolder
from tuner.sweep.check_job import check_of
from tuner.sweep.mirrored_list import common_mirror, upload_list
from tuner.sweep.plan import PlannedRun

log = logging.getLogger("tuner")

_LOCK_PATIENCE = 3.0  # seconds


@dataclass
class Outcome:
    failed: list[str] = field(default_factory=list)  # the runs' names
    stop: Stopped | RunError | None = None  # how the command is to end, if it did not get through its runs


class Sweep:
    """On several machines, each runs the same sweep, and so launches its share of the same jobs in the same order."""

    def __init__(self, folder: SweepFolder, runs: Sequence[PlannedRun]) -> None:
        self._folder, self._runs = folder, list(runs)
        self._started = time.time()
        self._relay = SignalRelay()
        self._lock = filelock.FileLock(folder.lock)
        self._one_machine = runs[0].request.flags.get("nnodes", "1") in ("1", "1:1")
        is_first_node = runs[0].request.flags.get("node_rank", "0") == "0"  # the others may have no credentials
        self._mirror = common_mirror(runs) if is_first_node else None
        self._trained = False  # whether this launch has got any further

    @contextmanager
    def checked(self) -> Iterator[list[PlannedRun]]:
        """Check every combination, and then take the folder. Yields the runs that are to be launched."""
        with self._relay.listening():
            waiting = self._check()
            with atomic_files.writing(self._folder.root, UserError):
                self._folder.root.mkdir(parents=True, exist_ok=True)
                if self._one_machine:
                    self._take_folder()
            try:
                self._record()
                yield waiting
            finally:
                self._lock.release(force=True)

    def launch(self, waiting: Sequence[PlannedRun]) -> Outcome:
        outcome = Outcome()
        for number, run in enumerate(waiting, 1):
            # Machines that looked at their own clocks could disagree. There, the next run stops itself.
            is_late = self._one_machine and time.time() - self._started >= (
                seconds(run.cfg, "max_time") or float("inf")
            )
            if self._relay.received or (is_late and self._trained):
                outcome.stop = self._stop(self._relay.received or signal.SIGALRM)
                break
            log.info("%s", printable(f"\nRun {number} of {len(waiting)}: {run.entry.name}"))
            ending, _ = self._relay.run(self._request(run.request, run.entry.name))
            if self._was_stopped(ending):
                self._trained |= ending.kind == Kind.STOPPED
                say(ending.message if ending.kind == Kind.STOPPED else "")
                outcome.stop = self._stop(self._relay.received or ending.status - 128)
                break
            say(ending.message)
            self._trained |= ending.kind == Kind.DONE
            if ending.status:
                outcome.failed.append(run.entry.name)
                # Another's message might quote a secret that the config does not know of.
                message = "It crashed." if ending.kind == Kind.CRASHED else ending.message.removeprefix("error: ")
                run.entry.error = run.cfg.environment.conceal(message) or "It failed."
                self._record()
        return outcome

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For the files that every machine writes."""
        with self._lock:
            yield

    def _check(self) -> list[PlannedRun]:
        count = len(self._runs)
        log.info(f"Checking {count} combination{'s' * (count > 1)}, and preparing the data.")
        ending, finished = self._relay.run(self._request(check_of(self._runs), "check"))
        if self._relay.received or self._was_stopped(ending):
            raise self._stop(self._relay.received or ending.status - 128)
        if ending.status:
            raise (UserError if ending.status == 2 else RunError)(ending.message.removeprefix("error: "))
        if not self._one_machine:  # only one of them has the answer; a finished run says so itself
            return self._runs
        # A finished run that is mirrored may still have to upload.
        waiting = [run for run, done in zip(self._runs, finished, strict=True) if not done or run.cfg.sync_to]
        if len(waiting) < count:
            log.info(f"Already finished: {count - len(waiting)} of {count}.")
        return waiting

    def _take_folder(self) -> None:
        try:
            self._lock.acquire(timeout=_LOCK_PATIENCE)
        except filelock.Timeout:
            raise UserError(
                f"Another sweep is using {self._folder.root} now.\nWait for it or stop it, or set a new output_dir."
            ) from None

    def _request(self, request: JobRequest, name: str) -> JobRequest:
        """`max_time` counts from the sweep's start. A machine that is ahead must not join the previous job."""
        flags = request.flags | (
            {"rdzv_id": f"{request.flags['rdzv_id']}-{name}"} if "rdzv_id" in request.flags else {}
        )
        return replace(request, flags=flags, started=self._started)

    def _record(self) -> None:
        """Runs of earlier launches stay in the list, and so in the ranking, for as long as they have a folder."""
        with self.writing():
            listed = {each.name: each for each in self._folder.read_runs() if (self._folder.root / each.name).is_dir()}
            listed |= {run.entry.name: run.entry for run in self._runs}
            self._folder.write_runs(listed.values())
        if self._mirror:
            upload_list(self._mirror, list(listed.values()))

    def _was_stopped(self, ending: ExitStatus) -> bool:
        """A signal may reach a run alone, as from a scheduler that signals every process."""
        before_a_step = self._relay.received == signal.SIGUSR1 and "SIGUSR1" in ending.message
        return ending.kind in (Kind.STOPPED, Kind.INTERRUPTED) or before_a_step

    def _stop(self, number: int) -> Stopped | RunError:
        number = number if number > 0 else signal.SIGUSR1  # the one signal that may end a run with status 1
        if not self._trained:
            return stopped_without_progress(number)
        cause = "at max_time" if 128 + number == OUT_OF_TIME else f"on {signal.Signals(number).name}"
        return Stopped(number, f"The sweep stopped {cause}. To continue it, run the same command again.")
