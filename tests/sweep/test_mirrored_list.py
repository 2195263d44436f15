"""A sweep's list of runs at its `sync_to`, and the ranking that `tune report URL` makes from it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.stores import Watched
from tuner.run.output.sweep_folder import SweepFolder, SweepRun
from tuner.sweep.mirrored_list import upload_list

A, B, C = (SweepRun(name, {"seed": name}) for name in "abc")


def test_a_mirrored_sweep_is_ranked_at_its_url(command, tiny_model, chats):
    url = f"file://{Path.cwd()}/mirror"
    rows = [f"dataset.path={chats}", "dataset_val.fraction=0.2", "max_steps=1"]
    words = [f"model.path={tiny_model}", *rows, "output_dir=out", f"sync_to={url}", "--json"]
    ranking = json.loads(command("sweep", *words, "--vary", "optimizer.lr=0,1e-2").out)
    shutil.rmtree("out")

    report = json.loads(command("report", url, "--json", "--output", "page.html").out)
    expected = [run | {"path": f"{url}/{run['name']}"} for run in ranking["runs"]]
    assert ranking["ranked"] and report["sweeps"] == [ranking | {"path": url, "runs": expected}]
    assert [run["path"] for run in report["runs"]] == [run["path"] for run in expected]
    assert "Ranked by val_loss" in Path("page.html").read_text()

    shutil.rmtree("mirror/lr-0")
    waiting = json.loads(command("report", url, "--json").out)["sweeps"][0]["runs"][1]
    assert (waiting["path"], waiting["status"]) == (f"{url}/lr-0", "not started")
    Path("mirror/sweep.json").write_text('{"tune_sweep": 1, "runs": [{"name": "../elsewhere", "values": {}}]}')
    assert f"{url}/sweep.json is damaged" in command("report", url, status=2).err


def test_earlier_runs_stay_listed_while_they_have_a_mirror(tmp_path):
    upload_list(str(tmp_path), [A, B])
    (tmp_path / "a").mkdir()
    upload_list(str(tmp_path), [C])
    assert SweepFolder(tmp_path).read_runs() == [A, C]


@pytest.mark.parametrize("content", ['{"mine": 1}', '{"tune_sweep": 2, "runs": []}'])
def test_another_file_of_that_name_is_kept(tmp_path, caplog, content):
    (tmp_path / "sweep.json").write_text(content)
    upload_list(str(tmp_path), [A])
    assert (tmp_path / "sweep.json").read_text() == content and "was not sent" in caplog.text


def test_an_outage_only_warns(tmp_path, monkeypatch, caplog):
    def fail(operation, path):
        raise ConnectionError("no route for hunter2")

    monkeypatch.setattr(Watched, "before", staticmethod(fail))
    upload_list(f"watched://me:hunter2@{tmp_path}", [A])
    assert "no route" in caplog.text and "hunter2" not in caplog.text
