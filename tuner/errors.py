"""The ways a command ends early, each with its exit status and no traceback."""

import difflib
import signal
from collections.abc import Iterable


class UserError(Exception):
    """The user's input was refused (status 2). The message says what is wrong, where it was set and what to do."""


class RunError(Exception):
    """The run failed for a known cause (status 1), such as a full disk."""


class Stopped(Exception):
    """The run saved and stopped on a signal (status 128 + signal)."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(signal, message)
        self.signal = signal

    def __str__(self) -> str:
        return str(self.args[1])


class Finished(Exception):
    """There is nothing left to do (status 0), as when a finished run is started again."""


def stopped_without_progress(number: int) -> Stopped | RunError:
    """The ending of a launch that a signal stopped before it had trained a step.

    A job script queues the job again on SIGUSR1's exit status, so only a launch that got further may return it.
    """
    if number == signal.SIGUSR1:
        return RunError(
            "SIGUSR1 came before this launch had trained a step, so the same job would get no further.\n"
            "Give it more time: under SLURM, raise --time, or lower the seconds in --signal=USR1@900."
        )
    name = signal.Signals(number).name
    return Stopped(number, f"Stopped by {name}, with nothing new to save. Run the same command again.")


def how_to_install(extra: str) -> str:
    """A sentence without its full stop. tune is on no index, so its name would find nothing, or another's package."""
    return f'Run `pip install ".[{extra}]"` in your clone of tune'


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that names the nearest choice, with a leading space; empty when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""
