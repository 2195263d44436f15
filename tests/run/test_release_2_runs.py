"""Stopped runs of the kinds that the second release added. The oracle is that release's unbroken run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.fixtures.make_release_2 import BASE, KINDS, MIRROR, OUT, ROOT, ROWS, STOP, metrics_of
from tests.models import zoo
from tests.run.harness import Job, contents, weights
from tests.support.tiers import quick_of

QUICK = ("muon", "grpo", "mirror")


def enter_copy(name):
    """Fills the working folder with the place where it ran. Returns what the unbroken run logged."""
    shutil.copytree(ROOT / name, ".", dirs_exist_ok=True)
    return json.loads(Path("unbroken.json").read_text())


def assert_logged(job, expected):
    for line, wanted in zip(metrics_of(job), expected, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", quick_of(KINDS, QUICK))
def test_it_exports_and_the_same_command_continues_it(name, command, monkeypatch):
    unbroken = enter_copy(name)
    job = Job(BASE, ROWS, OUT, tuple(unbroken["settings"]))
    monkeypatch.setenv("MIRROR", f"file://{MIRROR.absolute()}")
    checkpoint = job.at(MIRROR if name == "mirror" else OUT).checkpoint(STOP)
    command("export", checkpoint, "export")
    torch.testing.assert_close(weights(Path("export")), load_file("stopped.safetensors"), rtol=0, atol=1e-6)
    zoo.load("export")

    log = job.train().log
    assert f"after step {STOP}" in log and "Changed since" not in log
    assert_logged(job, unbroken["metrics"])


@pytest.mark.slow
def test_a_sweep_keeps_its_finished_run_and_goes_on_with_the_others(command):
    unbroken = enter_copy("sweep")
    finished, stopped = contents(OUT / "lr-1e-3"), Job(BASE, ROWS, OUT / "lr-3e-2")
    times = stopped.column("step_time_s")
    ended = command("sweep", *unbroken["words"], "--json")
    assert "Already finished: 1 of 3" in ended.err
    assert stopped.column("step_time_s")[:STOP] == times  # those steps were not trained again
    assert contents(OUT / "lr-1e-3") == finished
    for name, expected in unbroken["metrics"].items():
        assert_logged(Job(BASE, ROWS, OUT / name), expected)
    ranking = sorted(unbroken["metrics"], key=lambda name: unbroken["metrics"][name][-1]["val_loss"])
    assert [run["name"] for run in json.loads(ended.out)["runs"]] == ranking
