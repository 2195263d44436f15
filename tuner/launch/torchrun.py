"""torchrun's flags, and its agent on a thread of the launcher."""

import argparse
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

from tuner.errors import UserError
from tuner.launch.exit_status import ExitStatus, Kind
from tuner.launch.start_up import end_start_up

# Listed here because asking torchrun would import torch. Left out: those that say how to run a script.
_SWITCHES = ["standalone", "virtual_local_rank"]
_FLAGS = {
    "nproc_per_node": "processes on this machine: a number, or gpu",
    "nnodes": "machines in the job",
    "node_rank": "this machine's number from 0, with --master_addr",
    "master_addr": "address of machine 0",
    "master_port": "a free port on machine 0",
    "rdzv_backend": "c10d, to let the machines number themselves",
    "rdzv_endpoint": "HOST:PORT where they meet",
    "rdzv_id": "a name for the job, the same on every machine",
    "max_restarts": "times to start again after a crash",
    **dict.fromkeys(["rdzv_conf", "local_addr", "monitor_interval", "start_method", "role", "numa_binding"]),
    **dict.fromkeys(["log_dir", "redirects", "tee", "local_ranks_filter", "logs_specs", "event_log_handler"]),
    **dict.fromkeys(["duplicate_stdout_filters", "duplicate_stderr_filters", "shutdown_timeout"]),
}
_SHORT = {"redirects": ["-r"], "tee": ["-t"]}
_DEVICE_COUNTS = ("gpu", "cpu", "xpu", "auto")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("torchrun", "Without these flags there is one process. Its others work too.")
    for name in [*_FLAGS, *_SWITCHES]:
        spellings = [*_SHORT.get(name, []), *dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])]
        options: dict[str, Any] = {"action": "store_const", "const": ""} if name in _SWITCHES else {"metavar": "X"}
        group.add_argument(*spellings, dest=name, help=_FLAGS.get(name) or argparse.SUPPRESS, **options)


def flags_from(args: argparse.Namespace) -> dict[str, str]:
    """Schedulers such as Kubeflow give torchrun its flags as PET_ variables."""
    flags = {name: os.environ[f"PET_{name.upper()}"] for name in _FLAGS if f"PET_{name.upper()}" in os.environ}
    return flags | {name: getattr(args, name) for name in [*_FLAGS, *_SWITCHES] if getattr(args, name) is not None}


def world_size_of(flags: dict[str, str]) -> int | None:
    """None where only torchrun can tell."""
    processes, nodes = flags.get("nproc_per_node", "1"), flags.get("nnodes", "1").split(":")
    if not (_is_count(processes) or processes in _DEVICE_COUNTS):
        raise UserError(f"--nproc_per_node is {processes}, but must be a number of processes, or gpu.")
    if len(nodes) > 2 or not all(map(_is_count, nodes)):
        raise UserError(f"--nnodes is {flags['nnodes']}, but must be a number of machines, or MIN:MAX.")
    if flags.get("node_rank", "0").isdecimal() and int(flags.get("node_rank", "0")) >= int(nodes[-1]):
        raise UserError(f"--node_rank is {flags['node_rank']}, but --nnodes is {nodes[-1]} and nodes count from 0.")
    return int(processes) * int(nodes[0]) if _is_count(processes) and len(set(nodes)) == 1 else None


def may_restart(flags: dict[str, str]) -> bool:
    return flags.get("max_restarts", "0") != "0" or len(set(flags.get("nnodes", "1").split(":"))) > 1


def _is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


class Agent(threading.Thread):
    """Off the main thread torchrun installs no signal handlers, so it never cuts a save short after its 30 s."""

    def __init__(self, flags: dict[str, str], folder: Path) -> None:
        super().__init__(daemon=True)
        self.flags = flags if flags.keys() & {"log_dir", "redirects", "tee"} else flags | {"log_dir": str(folder)}
        self.folder = folder
        self.error: BaseException | None = None  # its frames keep alive the store that other nodes still read

    def run(self) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        if may_restart(self.flags):  # c10d's shared store stays where it first was, even if node 0 becomes another
            os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        if "LOGLEVEL" not in os.environ:  # torchrun's own switch for its messages
            logging.disable(logging.CRITICAL)
        # -P keeps a user's tokenizers.py from hiding the library, except where this package is found that way.
        python = [sys.executable, "-u", *([] if Path(__file__).parents[2] == Path.cwd() else ["-P"])]
        flags = [f"--{name}" if name in _SWITCHES else f"--{name}={value}" for name, value in self.flags.items()]
        try:
            from torch.distributed import run as torchrun

            end_start_up()
            parser = torchrun.get_args_parser()
            parser.error = _refuse  # type: ignore[method-assign,assignment]
            torchrun.run(
                parser.parse_args([*flags, "--no-python", *python, "-m", "tuner.launch.worker", str(self.folder)])
            )
        except BaseException as error:
            self.error = error

    def exit_codes(self) -> dict[int, int]:
        """By process id, for the workers that failed."""
        return {failure.pid: failure.exitcode for failure in getattr(self.error, "failures", {}).values()}

    def ending(self) -> ExitStatus:
        """Why it ended, where no worker has said."""
        if codes := self.exit_codes():
            return ExitStatus(Kind.CRASHED, 1, f"error: a worker could not start (status {max(codes.values())}).")
        reason = str(self.error or "the job was already full or over").splitlines() or [type(self.error).__name__]
        if isinstance(self.error, ValueError | AssertionError):
            return ExitStatus(Kind.FAILED, 2, f"error: torchrun refused its flags: {reason[0]}")
        advice = "Check that every node was started, and that the address is right and its port free and open."
        return ExitStatus(Kind.FAILED, 1, f"error: torchrun could not gather the job's nodes: {reason[0]}\n{advice}")


def _refuse(message: str) -> None:
    raise ValueError(message)
