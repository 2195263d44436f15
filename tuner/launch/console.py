"""Messages on standard error."""

import errno
import logging
import os
import signal
import sys
from contextlib import AbstractContextManager, suppress

from tuner.core.logs import muted
from tuner.core.process import STOP_SIGNALS
from tuner.launch import events
from tuner.launch.exit_status import ExitStatus


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # the terminal may be gone, and the run must still save and end well
        if message:
            print(f"{message}\n", end="", file=sys.stderr, flush=True)  # one write, so that ranks' lines do not mix


def announce(ending: ExitStatus) -> None:
    """Say how the job ended: to the person at the terminal, or to the Python call that started it."""
    say(events.line_for(ending) if events.caller_folder() else ending.message)


def prefix_for(level: int) -> str:
    if level >= logging.ERROR:
        return "error: "
    return "warning: " if level >= logging.WARNING else ""


def prepare_to_exit() -> None:
    """The exit status is settled: neither a second Ctrl-C nor a closed terminal or pipe may change it."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def without_notices() -> AbstractContextManager[None]:
    """For reading a job's config outside of the one reading that gives its notices."""
    return muted(logging.WARNING)


def set_up_logging(rank: int = 0) -> None:
    """Rank 0 speaks for the job; the others report only errors."""
    log = logging.getLogger("tuner")
    log.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    if not any(isinstance(handler, _Handler) for handler in log.handlers):
        log.addHandler(_Handler())


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if events.caller_folder():
            say(events.line_for(events.Message(record.levelno, self.format(record), getattr(record, "progress", None))))
            return
        prefix = prefix_for(record.levelno)
        if "tqdm" not in sys.modules:
            say(prefix + self.format(record))
            return
        with suppress(OSError, ValueError), sys.modules["tqdm"].tqdm.external_write_mode(file=sys.stderr):
            say(prefix + self.format(record))  # above a progress bar, not through it
