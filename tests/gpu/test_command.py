"""`make gpu` in its CPU mode, and `tune verify --device cuda` as far as it goes without a GPU."""

import json
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from benchmarks.gpu import results
from benchmarks.gpu.scheduler import ALONE, Case, run_cases
from benchmarks.gpu.workspace import Workspace
from tests.support.command import PATIENCE_S, ROOT
from tests.support.tiers import slow
from tuner.cli.main import main

GPU = results.Machine("H100", gpus=1, gib=80, software="torch")
ONE_OF_EACH_PART = ["tests/all", "recipe/full", "layouts/tp", "plan/mixed", "speed/decoding"]


@pytest.mark.parametrize("cases", [ONE_OF_EACH_PART, *slow([])], ids=["one case of each", "every case"])
def test_the_cpu_mode_passes_in_every_part(cases, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", *cases, "--device", "cpu", "--out", tmp_path, "--minutes", "15"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=4 * PATIENCE_S)
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = tmp_path.glob("*/results.json")
    parts = {row["case"].partition("/")[0] for row in json.loads(path.read_text()) if row["status"] == "passed"}
    assert parts == {"tests", "recipe", "layouts", "plan", "speed"}
    with pytest.raises(SystemExit, match="CPU mode"):
        results.record(path)


def test_no_case_stops_another_and_a_timed_one_runs_alone(tmp_path):
    running, beside = set(), {}

    def work(name, error, workspace):
        running.add(name)
        time.sleep(0.05)
        beside[name] = running - {name}
        running.remove(name)
        if error:
            raise error
        return results.Finding("fine")

    def case(name, gib, error=None, gpus=1):
        return Case(name, partial(work, name, error), None, gib, gpus)

    cases = [case("a", 1, ValueError("wrong\nat length")), case("b", 1, TimeoutError()), case("c", ALONE)]
    cases += [case("d", 1, gpus=2), case("e", 1)]
    report = results.Report(tmp_path / "results.json", GPU)
    run_cases(cases, Workspace("cuda", tmp_path, tmp_path / "log", time.monotonic() + 60), GPU, report.add)
    rows = json.loads((tmp_path / "results.json").read_text())
    assert [row["status"] for row in rows] == ["failed", "out of time", "passed", "skipped", "passed"]
    assert rows[0]["summary"] == "wrong" and "at length" in (tmp_path / "a.log").read_text()
    assert not beside["c"] and not report.passed


def test_the_docs_table_is_the_recorded_results(tmp_path):
    recorded, page = tmp_path / "gpu.json", tmp_path / "performance.md"
    recorded.write_text(results.RECORDED.read_text())
    page.write_text(results.PAGE.read_text())
    assert results.table(json.loads(recorded.read_text())) in page.read_text()

    report = results.Report(tmp_path / "results.json", GPU)
    for summary in ("an earlier figure", "a later figure"):
        report.rows.clear()
        report.add(results.Outcome("new/case", "passed", summary))
        report.add(results.Outcome("new/other", "skipped", "needs 8 GPUs"))
        results.record(tmp_path / "results.json", recorded, page)
    added = set(page.read_text().splitlines()) - set(results.PAGE.read_text().splitlines())
    assert len(added) == 1 and "new/case | passed | a later figure | 1 x H100" in added.pop()


@pytest.mark.parametrize(("gpus", "message"), [(0, "finds no GPU"), (1, "each of the 2 processes")])
def test_verify_refuses_too_few_gpus(gpus, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr("tuner.rehearsal.verify.spawn.warm_up", lambda: None)
    assert main(["verify", "--device", "cuda", "--nproc_per_node", "2", "--config", "smollm2_135m"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_verify_starts_a_fresh_process_that_asks_for_the_gpu(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert main(["verify", "--device", "cuda", "--config", "smollm2_135m"]) == 2
    assert "device is cuda (set by tune verify)" in capsys.readouterr().err
