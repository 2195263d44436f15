"""Signals, deadlines, hangs, non-finite steps and exhausted memory."""

import fcntl
import os
import pty
import signal
import struct
import subprocess
import termios
import time
from functools import partial

import pytest
import torch

from tests.run.harness import RECIPE, assert_same_weights, at_step, edited_recipe, poison, weights
from tests.support.command import finish, start_tune, tune, wait_until
from tests.support.tiers import slow
from tuner.cli.main import main
from tuner.config import load_config
from tuner.config.run_checks import seconds
from tuner.errors import RunError, Stopped
from tuner.launch.exit_status import interrupted

IN_TERMINALS = [signal.SIGINT, signal.SIGHUP]
SIGNALS = [*IN_TERMINALS, signal.SIGTERM, signal.SIGUSR1]
TORCHRUN_GRACE = 30


def _pausing_recipe(path, pause):
    """In step 2, each rank says where it is, and then runs `pause`."""
    inserted = (
        "if run.step == 2:\n"
        "                    (output.folder.logs / 'paused').touch()\n"
        f"                    {pause}\n"
        "                grad_norm = engine"
    )
    return edited_recipe(path, ("import tuner\n", "import os, time\nimport tuner\n"), ("grad_norm = engine", inserted))


@pytest.mark.parametrize(
    ("processes", "signals", "wait_s"), [(1, IN_TERMINALS, 1), *slow((1, SIGNALS, 1), (2, SIGNALS, TORCHRUN_GRACE + 2))]
)
def test_each_signal_saves_at_the_end_of_a_long_step(processes, signals, wait_s, job, unbroken, tmp_path):
    """Side by side. SIGINT is a Ctrl-C and SIGHUP a closed terminal, each in a terminal of its own."""
    flags = ["--nproc_per_node", processes] if processes > 1 else []
    release = tmp_path / "release"
    recipe = _pausing_recipe(tmp_path / "slow.py", f"while not os.path.exists({str(release)!r}): time.sleep(0.2)")
    jobs = {number: job.at(tmp_path / number.name) for number in signals}
    terminals = {number: _Terminal() for number in IN_TERMINALS}
    sent = [number for number in signals if number not in terminals]
    launches = {
        number: start_tune(
            *("run", *flags, recipe, *each.overrides()),
            **(terminals[number].options if number in terminals else {}),
        )
        for number, each in jobs.items()
    }
    try:
        for number, each in jobs.items():
            wait_until((each.out / "logs" / "paused").exists, launches[number])
        assert "step 1/6 |" in terminals[signal.SIGINT].read() or "step 0/6 |" in terminals[signal.SIGINT].text
        os.write(terminals[signal.SIGINT].master, b"\x03")
        os.close(terminals[signal.SIGHUP].master)
        for number in sent:
            launches[number].send_signal(number)
        time.sleep(wait_s)
        release.touch()
        results = {number: finish(launch, status=128 + number) for number, launch in launches.items()}
    finally:
        for launch in launches.values():
            launch.kill()
    for text in (*(results[number].stderr for number in sent), terminals[signal.SIGINT].read()):
        assert text.count("run the same command again") == 1 and "Traceback" not in text
    for number, each in jobs.items():
        assert each.saved_steps() == [2] and each.column("step") == [1, 2], number
        assert each.summary()["status"] == "stopped"
    assert "after step 2" in jobs[signal.SIGHUP].train(recipe=recipe).log
    assert jobs[signal.SIGHUP].column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)


class _Terminal:
    def __init__(self):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
        os.set_blocking(self.master, False)
        self.text = ""
        self.options = {"stdin": slave, "stdout": slave, "stderr": slave, "preexec_fn": partial(self._adopt, slave)}

    @staticmethod
    def _adopt(slave):
        os.setsid()
        fcntl.ioctl(slave, termios.TIOCSCTTY, 0)

    def read(self):
        try:
            while chunk := os.read(self.master, 65536):
                self.text += chunk.decode(errors="replace")
        except BlockingIOError:
            pass
        return self.text


def _signal_twice():
    signal.raise_signal(signal.SIGUSR1)
    signal.raise_signal(signal.SIGTERM)


def test_a_signal_to_one_rank_stops_all_at_the_same_step(job):
    outcome = job.attempt("save_every_n_steps=2", ranks=2, faults=[at_step(3, _signal_twice, rank=1)])
    assert outcome.ended(Stopped, "after step 3 of 6", "SIGUSR1").ending.signal == signal.SIGUSR1
    assert job.saved_steps() == [2, 3]


def test_a_stop_in_the_last_step_leaves_only_the_export(job, unbroken):
    job.stop_after(6)
    job.train()
    assert_same_weights(job.out / "final", unbroken.out / "final")


def _steps_of_a_minute(patch):
    """The clocks jump a minute in each step, so that nothing here depends on the machine's speed."""
    ahead = [0]
    for clock in (time.monotonic, time.perf_counter):
        patch.setattr(time, clock.__name__, lambda clock=clock: clock() + 60 * ahead[0])
    for step in range(1, 7):
        at_step(step, partial(ahead.__setitem__, 0, step))(patch)


def test_max_time_saves_before_the_deadline(job, unbroken):
    outcome = job.attempt("max_time=4m25s", "step_timeout=null", faults=[_steps_of_a_minute], fork=True)
    assert outcome.ended(Stopped, "after step 3", "max_time").ending.signal == signal.SIGALRM
    assert "after step 3" in job.train().log
    assert job.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("text", "expected"), [("90", 90), ("90m", 5400), ("1h30m", 5400), ("3:50:00", 13800), ("1-00:00:05", 86405)]
)
def test_durations(job, text, expected):
    assert seconds(load_config(None, job.overrides(f"max_time={text}")), "max_time") == expected


def test_a_hung_rank_ends_the_job_and_names_the_step(job, tmp_path):
    recipe = _pausing_recipe(tmp_path / "hangs.py", "time.sleep(1000 * int(os.environ['RANK']))")
    result = tune("run", "--nproc_per_node", 2, recipe, *job.overrides("step_timeout=6"), status=1)
    assert result.stderr.count("step 2 has not ended after 6 s") == 1
    assert "hangs.py" in (job.out / "logs" / "hang_rank_1.txt").read_text().split("most recent call first")[-1]


def test_a_non_finite_step_never_reaches_the_weights(job, tmp_path):
    settings = ["save_every_n_steps=1", "keep_last_n_checkpoints=null", "shuffle=false"]
    outcome = job.attempt(*settings, ranks=2, faults=[poison(3, rank=1), at_step(3, partial(signal.raise_signal, 15))])
    (warning,) = [line for line in outcome.ended(Stopped).log.splitlines() if "skipped" in line]
    assert "Step 3" in warning and job.data.name in warning and "9" in warning and "12" in warning
    for step in (2, 3):
        assert main(["export", str(job.checkpoint(step)), str(tmp_path / str(step))]) == 0
    assert_same_weights(tmp_path / "2", tmp_path / "3")
    job.train(*settings, faults=[poison(5, 6)])
    assert job.column("skipped") == [None, None, True, None, True, True]
    assert job.lines()[2]["grad_norm"] is None and job.summary()["skipped_steps"] == 3
    assert all(tensor.isfinite().all() for tensor in weights(job.out / "final").values())


def test_several_non_finite_steps_in_a_row_fail_the_run(job):
    outcome = job.attempt("save_every_n_steps=1", ranks=2, faults=[poison(3, 4, 5, rank=1)])
    outcome.ended(RunError, "3 steps in a row", "step_2")
    assert job.saved_steps() == [1, 2] and not (job.out / "final").exists()
    assert job.summary()["status"] == "failed"


def test_a_stop_after_a_skipped_step_keeps_the_last_good_checkpoint(job):
    job = job.plus("save_every_n_steps=1", "keep_last_n_checkpoints=1")
    job.attempt(faults=[poison(3), at_step(3, partial(signal.raise_signal, 15))]).ended(Stopped)
    assert job.saved_steps() == [2, 3]
    job.attempt(faults=[poison(4, 5)]).ended(RunError, "3 steps in a row", "step_2")


def test_a_ruined_run_fails_however_short_it_is(job, tmp_path):
    job.attempt("max_steps=2", faults=[poison(1, 2)]).ended(RunError, "no step had a finite loss")
    job.at(tmp_path / "blown").attempt("max_steps=2", "optimizer.lr=1e30").ended(RunError, "update of step 1")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_out_of_memory_names_the_settings_that_help(job, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    outcome = job.attempt(f"device={device}", faults=[_greedy_model])
    outcome.ended(RunError, "out of", "memory", "micro_batch_tokens", "enable_activation_checkpointing=true")
    job.train("max_steps=1", "tokenizer.max_seq_len=100")


def _greedy_model(patch):
    from tuner.training.engine import Engine

    begin_step = Engine.begin_step

    def begin(engine, step, total_steps):
        begin_step(engine, step, total_steps)
        engine.stages[0].register_forward_pre_hook(lambda *_: torch.empty(2**50, device=engine.mesh.device))

    patch.setattr(Engine, "begin_step", begin)


@pytest.mark.parametrize(("status", "requeued"), [(128 + signal.SIGUSR1, True), (None, False)])
def test_the_slurm_script_requeues_only_after_progress(tmp_path, status, requeued):
    """With stand-ins for SLURM's commands, and a `tune` that gets the warning before it can handle one."""
    commands = {
        "scontrol": f'[ "$1" = requeue ] && touch {tmp_path}/requeued; echo localhost',
        "srun": '"$@"',
        "tune": f"kill -USR1 $$; exit {status or interrupted(signal.SIGUSR1).status}",
    }
    for name, script in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {f"SLURM_{name}": "1" for name in ("JOB_NODELIST", "JOB_ID", "JOB_NUM_NODES", "NODEID")}
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert subprocess.run(["bash", RECIPE.with_name("slurm.sbatch")], env={"PATH": path, **slurm}).returncode
    assert (tmp_path / "requeued").exists() == requeued


def test_a_signal_ends_dpos_reference_pass_at_once(job, tmp_path):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(f'{{"prompt": "{n}?", "chosen": "yes", "rejected": "no"}}\n' for n in range(8)))
    recipe = tmp_path / "mine.py"
    hook = "stages[0].register_forward_pre_hook(lambda *_: __import__('signal').raise_signal(15))\n        "
    text = RECIPE.with_name("dpo.py").read_text()
    recipe.write_text(text.replace("tuner.compute_reference(", hook + "tuner.compute_reference("))
    said = tune("run", recipe, *job.overrides(f"dataset.path={pairs}"), status=128 + signal.SIGTERM).stderr
    assert "Reference: scoring" in said and "Reference: done" not in said and "nothing new to save" in said
