"""How jobs of real processes end."""

import json
import os
import pty
import signal
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.command import finish, free_port, start_tune, wait_until
from tests.support.tiers import slow

PROBE = Path(__file__).with_name("probe.py")
TWO = ["--nproc_per_node", 2]


@pytest.fixture
def start(tmp_path):
    started = []

    def start(do, *arguments, **options):
        settings = ["model.path=none", "dataset.path=none", f"output_dir={tmp_path}", f"custom.do={do}"]
        started.append(start_tune("run", PROBE, *settings, *arguments, start_new_session=True, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def worker_pids(folder, process, count=2):
    files = [folder / f"pid_{rank}" for rank in range(count)]
    wait_until(lambda: all(file.exists() for file in files), process)
    return [int(file.read_text()) for file in files]


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def two_nodes(start, do, *on_second):
    flags = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    return [start(do, *flags, "--node_rank", 0), start(do, *flags, "--node_rank", 1, *on_second)]


@pytest.mark.slow
def test_two_ranks_start_again_after_a_crash_and_speak_once(start, tmp_path):
    process = start(
        "crash_once", *TWO, "--max-restarts=1", "seed=7", "pipeline_schedule=gpipe", env={"OMP_NUM_THREADS": None}
    )
    first, second = finish(process).stderr.split("Starting again.\n")
    assert "ZeroDivisionError: planted" in first
    assert [line.split()[0] for line in second.splitlines()] == ["warning:", "reached"]
    for rank in range(2):
        facts = json.loads((tmp_path / f"facts_{rank}.json").read_text())
        assert 1 <= facts.pop("threads") <= max(1, os.cpu_count() // 2)
        assert facts == {"seed": 7, "recipe": "probe", "ranks": [0, 1]}


def test_a_crash_shows_the_first_traceback_alone(start):
    stderr = finish(start("crash", *TWO), status=1).stderr
    assert "error: rank 1 failed.\nTraceback" in stderr
    assert stderr.count("Traceback") == 1
    assert stderr.endswith("ZeroDivisionError: planted\n")


@pytest.mark.slow
def test_a_rank_that_hangs_before_the_run_ends_the_job(start):
    stderr = finish(start("hang", *TWO, "step_timeout=0.25"), status=1).stderr
    assert "error: rank 0 has waited too long for another rank" in stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_one_ranks_refusal_is_the_message_on_every_node(start):
    first, second = (finish(process, status=2).stderr for process in two_nodes(start, "refuse"))
    assert first == "reached the end\nerror: the last rank says no\n"
    assert second == "error: the last rank says no\n"


@pytest.mark.slow
def test_a_dead_rank_ends_the_other_node(start, tmp_path):
    nodes = two_nodes(start, "wait")
    pids = worker_pids(tmp_path, nodes[0])
    os.kill(pids[0], signal.SIGSTOP)
    os.kill(pids[1], signal.SIGKILL)
    for process in nodes:
        stderr = finish(process, status=1).stderr
        assert stderr.startswith("error: rank 1 on ")
        assert "was killed by SIGKILL" in stderr
    wait_until(lambda: not running(pids[0]))


def test_nodes_with_different_settings_are_refused(start):
    for process in two_nodes(start, "nothing", "seed=1", "model.path=elsewhere"):
        assert finish(process, status=2).stderr.startswith("error: seed is 0 on rank 0, but 1 on rank 1.")


@pytest.mark.parametrize(("name", "target"), [("SIGUSR1", "every process"), *slow(("SIGTERM", "tune"))])
def test_a_signal_waits_for_the_save(start, tmp_path, name, target):
    number = signal.Signals[name]
    impatient = ["--shutdown_timeout", 0] if torch.__version__ >= "2.13" else []
    process = start("save_on_signal", *TWO, *impatient)
    pids = worker_pids(tmp_path, process)
    for pid in [process.pid, *(pids if target == "every process" else [])]:
        os.kill(pid, number)
    assert finish(process, status=128 + number).stderr == "saving\nSaved.\n"
    assert sorted(file.name for file in tmp_path.glob("saved_*")) == ["saved_0", "saved_1"]


@pytest.mark.parametrize("ranks", [1, *slow(2)])
def test_a_closed_terminal_still_saves(start, tmp_path, ranks):
    ours, theirs = pty.openpty()
    process = start("save_on_signal", *(TWO if ranks == 2 else []), stdout=theirs, stderr=theirs)
    os.close(theirs)
    worker_pids(tmp_path, process, ranks)
    os.close(ours)
    os.killpg(process.pid, signal.SIGHUP)
    finish(process, status=128 + signal.SIGHUP)
    assert len(list(tmp_path.glob("saved_*"))) == ranks


@pytest.mark.slow
def test_a_signal_before_the_run_ends_it_at_once(start, tmp_path):
    process = start("wait_in_a_collective", *TWO)
    pids = worker_pids(tmp_path, process)
    os.killpg(process.pid, signal.SIGINT)
    stderr = finish(process, status=128 + signal.SIGINT).stderr
    assert stderr.startswith("Stopped by SIGINT")
    assert stderr.count("\n") == 1
    assert not any(map(running, pids))


def test_no_worker_outlives_its_launcher(start, tmp_path):
    process = start("wait", *TWO, env={"TMPDIR": tmp_path})
    pids = worker_pids(tmp_path, process)
    process.kill()
    finish(process, status=-signal.SIGKILL)
    wait_until(lambda: not any(map(running, pids)))
