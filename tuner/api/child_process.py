"""Runs a job in a child process, and shows its messages here.

A job tunes the memory allocator, seeds generators, takes signals and ends its process if it hangs. In a child, none of
that reaches the caller, and all of its GPU memory comes back.
"""

import codecs
import logging
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from tqdm import tqdm

from tuner.config import given_functions
from tuner.core.process import stop_signals
from tuner.errors import RunError, UserError
from tuner.launch import events
from tuner.launch.console import prefix_for
from tuner.launch.exit_status import ExitStatus, Kind, died
from tuner.launch.job_folder import JobFolder, JobRequest

log = logging.getLogger("tuner")

_TICK_S = 0.1
_INTERRUPTS_TO_KILL = 3  # a double press of Ctrl-C must not cost the save
OUT_OF_TIME = 128 + signal.SIGALRM


def run_job(request: JobRequest) -> Any:
    """What the job returned on rank 0. It has ended, and saved if it could, before this returns or raises."""
    with _folder_with(request) as folder:
        with _start(folder, given_functions.pack(request.tree)) as child, _Output(child) as output:
            interruption = _wait(child, output)
        ending = output.ending
        if isinstance(interruption, KeyboardInterrupt) and ending and ending.kind != Kind.DONE:
            if ending.kind not in (Kind.STOPPED, Kind.INTERRUPTED):  # the save may have failed
                raise KeyboardInterrupt(ending.message) from interruption
            output.show(logging.INFO, ending.message)
        if interruption is not None:
            raise interruption
        if ending is None:
            raise RunError("\n".join([f"The job ended with {_how(child.returncode)}.", *output.last_lines]))
        if ending.status not in (0, OUT_OF_TIME):
            raise (UserError if ending.status == 2 else RunError)(ending.message.removeprefix("error: "))
        if ending.message:
            output.show(logging.INFO, ending.message)
        return folder.read_result()


class SignalRelay:
    """Runs jobs for a command, which owns its process: a signal that stops a run goes on to the job as it is."""

    def __init__(self) -> None:
        self.received = 0  # the first such signal
        self._child: subprocess.Popen[bytes] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._relay) for number in stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(self, request: JobRequest) -> tuple[ExitStatus, Any]:
        """How the job ended, and what it returned on rank 0."""
        with _folder_with(request) as folder:
            with _start(folder, functions=b"") as child, _Output(child) as output:
                self._child = child
                if self.received:  # while the child was being started
                    child.send_signal(self.received)
                output.relay_until_exit()
            return output.ending or died("the run", child.returncode), folder.read_result()

    def _relay(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if self._child is not None:
            self._child.send_signal(number)  # it does nothing once the child has ended


@contextmanager
def _folder_with(request: JobRequest) -> Iterator[JobFolder]:
    with tempfile.TemporaryDirectory(prefix="tune-", ignore_cleanup_errors=True) as path:
        folder = JobFolder(Path(path))
        folder.write_request(request)
        yield folder


def _start(folder: JobFolder, functions: bytes) -> "subprocess.Popen[bytes]":
    variables = {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),  # the caller's modules
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        events.CALLER_FOLDER: str(folder.path),
    }
    if functions:
        (folder.path / "functions").write_bytes(functions)
        variables[given_functions.FILE_VARIABLE] = str(folder.path / "functions")
    return subprocess.Popen(
        [sys.executable, "-u", "-P", "-m", "tuner.launch.child", str(os.getpid())],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # so that an interrupt reaches it once, from here
    )


def _wait(child: "subprocess.Popen[bytes]", output: "_Output") -> BaseException | None:
    """Returns the first exception that was raised here meanwhile, such as an interrupt. Each asks the job to stop."""
    raised: list[BaseException] = []
    while True:
        try:
            output.relay_until_exit()
            return raised[0] if raised else None
        except BaseException as error:
            raised.append(error)
            if len(raised) >= _INTERRUPTS_TO_KILL:
                child.kill()
                child.wait()
                return raised[0]
            child.send_signal(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)


def _how(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "SIGKILL, which often means that the machine ran out of memory"
    return signal.Signals(-exit_code).name if exit_code < 0 else f"status {exit_code}"


def _unless_closed() -> suppress:
    """A closed terminal or pipe is no reason to stop a run."""
    return suppress(OSError, ValueError)


class _Bar(tqdm):
    monitor_interval = 0  # or tqdm would leave a thread behind


class _Output:
    """Copies the child's output to `sys.stdout` and `sys.stderr`, which a notebook shows, and acts on its events."""

    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        self.ending: ExitStatus | None = None
        self.last_lines: deque[str] = deque(maxlen=10)
        self._child = child
        self._bar: _Bar | None = None
        self._unfinished_line = ""
        in_notebook = hasattr(sys.stderr, "pub_thread")  # ipykernel's stream
        self._screen = sys.stdout if in_notebook else sys.stderr  # a notebook shows standard error as a failure
        self._draws_bar = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._pipes = selectors.DefaultSelector()
        for pipe in (child.stdout, child.stderr):
            assert pipe is not None
            self._pipes.register(pipe, selectors.EVENT_READ, codecs.getincrementaldecoder("utf-8")("replace"))

    def __enter__(self) -> "_Output":
        return self

    def __exit__(self, *error: object) -> None:
        self._pipes.close()
        self._close_bar()

    def relay_until_exit(self) -> None:
        # The pipes may never close, since a process that the job started can outlive it.
        while self._child.poll() is None:
            self._relay(_TICK_S)
        while self._relay(0):
            pass
        if self._unfinished_line:
            self._take_errors("\n")

    def show(self, level: int, message: str) -> None:
        """Through the caller's logging, where that is set up."""
        if log.hasHandlers():
            log.log(level, "%s", message)
        elif level >= log.level:
            self._write(prefix_for(level) + message)

    def _relay(self, timeout: float) -> bool:
        ready = self._pipes.select(timeout)
        for key, _ in ready:
            if not (chunk := os.read(key.fd, 2**16)):
                self._pipes.unregister(key.fileobj)
            elif key.fileobj is self._child.stdout:
                with _unless_closed(), _Bar.external_write_mode(file=sys.stdout):
                    print(key.data.decode(chunk), end="", flush=True)
            else:
                self._take_errors(key.data.decode(chunk))
        return bool(ready)

    def _take_errors(self, text: str) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in lines:
            plain, event = events.parse(line)
            if isinstance(event, ExitStatus):
                self.ending = event
            if plain:
                self.last_lines.append(plain)
                self._write(plain)
            if not isinstance(event, events.Message):
                continue
            if event.progress and self._draws_bar and log.level <= logging.INFO:
                with _unless_closed():
                    self._draw(*event.progress)
            else:
                self.show(event.level, event.text)

    def _write(self, line: str) -> None:
        with _unless_closed():
            _Bar.write(line, file=self._screen)

    def _draw(self, step: int, total_steps: int, description: str) -> None:
        if self._bar is None:
            layout = "step {n_fmt}/{total_fmt} |{bar:20}| {desc}"
            self._bar = _Bar(desc=description, initial=step, total=total_steps, bar_format=layout, file=self._screen)
        self._bar.set_description_str(description, refresh=False)
        self._bar.update(step - self._bar.n)
        if step == total_steps:
            self._close_bar()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
