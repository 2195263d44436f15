"""How a rank ended, and which of several endings is the job's."""

import re
import signal
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum

from tuner.core.process import STOP_SIGNALS
from tuner.errors import Finished, RunError, Stopped, UserError, stopped_without_progress

KNOWN_ENDINGS = (UserError, RunError, Stopped, Finished)

CONTINUE = "Run the same command again to continue from the last checkpoint."

_LOST_PEER = re.compile(r"Connection (closed|reset) by|Broken pipe|remote process exited|Failed to recv")
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|wait timeout after \d+ms")


class Kind(IntEnum):
    """One rank's ending makes the others fail too, so causes come after their effects, and the last one counts."""

    DONE = 0
    LOST_PEER = 1
    FINISHED = 2
    STOPPED = 3
    CRASHED = 4
    FAILED = 5
    INTERRUPTED = 6  # a signal came before the run could save
    DIED = 7


@dataclass(frozen=True)
class ExitStatus:
    kind: Kind
    status: int
    message: str = ""
    at: float = field(default_factory=time.time)

    @property
    def orderly(self) -> bool:
        """Whether the other ranks can be left to end by themselves, however long they take."""
        return self.kind in (Kind.DONE, Kind.FINISHED, Kind.STOPPED)

    @property
    def worth_a_restart(self) -> bool:
        return self.kind in (Kind.LOST_PEER, Kind.CRASHED, Kind.DIED)


def cause_among(endings: Iterable[ExitStatus]) -> ExitStatus:
    return max(endings, key=lambda ending: (ending.kind, -ending.at))


def exit_status_of(error: BaseException, rank: int | None = None) -> ExitStatus:
    if isinstance(error, UserError | RunError):
        return ExitStatus(Kind.FAILED, 2 if isinstance(error, UserError) else 1, f"error: {error}")
    if isinstance(error, Stopped):
        return ExitStatus(Kind.STOPPED, 128 + error.signal, str(error))
    if isinstance(error, Finished):
        return ExitStatus(Kind.FINISHED, 0, str(error))
    if isinstance(error, SystemExit):
        return ExitStatus(Kind.FAILED, 1, f"error: the recipe exited with {error.code!r}.") if error.code else done()
    if isinstance(error, BrokenPipeError):  # as in `tune eval --json | head`
        return ExitStatus(Kind.FAILED, 128 + signal.SIGPIPE)
    if rank is not None and isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        message = f"error: rank {rank} lost its connection to another rank, which ended early or whose machine is gone."
        return ExitStatus(Kind.LOST_PEER, 1, f"{message}\n{CONTINUE}")
    if rank is not None and isinstance(error, RuntimeError) and _TIMED_OUT.search(str(error)):
        message = f"error: rank {rank} has waited too long for another rank, which is probably hung."
        return ExitStatus(
            Kind.CRASHED, 1, f"{message}\n{CONTINUE} Raise step_timeout if the work really takes that long."
        )
    heading = "" if rank is None else f"error: rank {rank} failed.\n"
    return ExitStatus(Kind.CRASHED, 1, heading + "".join(traceback.format_exception(error)).rstrip())


def done() -> ExitStatus:
    return ExitStatus(Kind.DONE, 0)


def interrupted(number: int) -> ExitStatus:
    return replace(exit_status_of(stopped_without_progress(number)), kind=Kind.INTERRUPTED)


def died(who: str, exit_code: int | None) -> ExitStatus:
    """The ending of a process that left no word of its own."""
    if exit_code is not None and -exit_code in STOP_SIGNALS:
        return interrupted(-exit_code)
    if exit_code is None or exit_code >= 0:  # it has probably said why, as the watchdog does
        status = f", with status {exit_code}" if exit_code else ""
        return ExitStatus(Kind.DIED, 1, f"The job failed: {who} exited before the run was over{status}.")
    cause = ", which often means that the machine ran out of memory" if -exit_code == signal.SIGKILL else ""
    return ExitStatus(Kind.DIED, 1, f"error: {who} was killed by {signal.Signals(-exit_code).name}{cause}.\n{CONTINUE}")
