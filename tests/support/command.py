"""Run `tune` as a user does: in a process of its own."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_S = 300  # only so that a hang fails; nothing is timed
_PORTS = iter(range(20_000, 29_000)[os.getpid() % 90 :: 90])  # each test process has its own


def start_tune(*arguments, env=None, **options):
    """A Popen with text pipes. `env` adds variables, and None removes one."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path} | (env or {})
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "tuner", *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
    )


def finish(process, status=0):
    """Wait for a started `tune`, and check its exit status unless that is None."""
    try:
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
    finally:
        process.kill()
    assert status in (None, process.returncode), f"tune exited with {process.returncode}, not {status}:\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def tune(*arguments, status=0, **options):
    return finish(start_tune(*arguments, **options), status)


def wait_until(condition, process=None):
    """Fails early if `process` exits first."""
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if process is not None and process.poll() is not None and not condition():
            raise AssertionError(f"tune exited early with {process.returncode}:\n{process.communicate()[1]}")
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def free_port():
    """Below the ports that the kernel hands out, of which other tests' ranks could take one before it is used."""
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")
