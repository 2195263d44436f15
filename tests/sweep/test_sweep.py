"""`tune sweep`, and `tune eval` and `tune report` on its folder."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.run.harness import contents
from tests.support.command import ROOT, finish, free_port, start_tune, tune, wait_until
from tests.support.tiers import slow


@pytest.fixture
def settings(tiny_model, chats):
    rows = [f"dataset.path={chats}", "dataset_val.fraction=0.2", "dataset_test.fraction=0.2", "global_batch_size=4"]
    return [f"model.path={tiny_model}", *rows, "max_new_tokens=2", "output_dir=out"]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def lines(run):
    path = Path(run, "logs/metrics.jsonl")
    return path.read_text().splitlines() if path.exists() else []


def test_a_sweep_is_ranked_scored_and_reported_though_a_run_fails(command, settings):
    command("run", *settings, "optimizer.lr=1e-4", "output_dir=out/lr-1e-4")
    ended = command("sweep", *settings, "--vary", "optimizer.lr=1e-4,1e30,1e-2", "--json", status=1)
    assert "Already finished: 1 of 3" in ended.err
    best, second, failed = json.loads(ended.out)["runs"]
    assert "1 of 3 runs failed: lr-1e30" in ended.err and (failed["status"], failed["rank"]) == ("failed", None)
    assert [(run["name"], run["rank"]) for run in (best, second)] == [("lr-1e-2", 1), ("lr-1e-4", 2)]
    assert best["value"] == summary("out/lr-1e-2")["scores"]["val_loss"] < second["value"]
    assert "broke the weights" in Path("out/report.html").read_text()

    command("run", *settings, "optimizer.lr=1e-2", "output_dir=alone")
    ours, alone = (load_file(f"{run}/final/model.safetensors") for run in ("out/lr-1e-2", "alone"))
    assert all(ours[name].equal(alone[name]) for name in alone)

    scored = command("eval", "out")
    assert "left out: lr-1e30" in scored.err
    assert scored.err.count(" answers ") - scored.err.count(" answers reached") == 3  # the base answers once
    assert scored.out.rindex("out/lr-1e-2 ") < scored.out.rindex("out/lr-1e-4 ")
    command("eval", "alone")
    assert Path("out/lr-1e-4/eval/base.jsonl").read_text() == Path("alone/eval/base.jsonl").read_text()
    assert command("report", "out").out == "out/report.html\n" and "chance" in Path("out/report.html").read_text()
    report = json.loads(command("report", *Path("out").glob("[!.]*"), "--json").out)
    assert len(report["runs"]) == 3 and report["same_rows"]


@pytest.mark.slow
def test_a_repeated_sweep_trains_only_what_is_new_on_the_same_rows(command, settings, monkeypatch):
    monkeypatch.setenv("TUNE_CACHE_DIR", "cache")
    monkeypatch.setenv("SWEEPS", "secret-place")
    settings = [*settings, "output_dir=${oc.env:SWEEPS}/out"]
    command("sweep", *settings, "--vary", "seed=1")
    out = Path("secret-place/out")
    before, cached = contents(out / "seed-1"), sorted(Path("cache").rglob("tokens*"))
    ended = command("sweep", *settings, "--vary", "seed=1,2")
    assert "Already finished: 1 of 2" in ended.err and "Run 1 of 1: seed-2" in ended.err
    assert contents(out / "seed-1") == before and sorted(Path("cache").rglob("tokens*")) == cached != []
    first, second = summary(out / "seed-1"), summary(out / "seed-2")
    assert first["inputs"]["token_hashes"] == second["inputs"]["token_hashes"] and first["scores"] != second["scores"]
    assert "secret-place" not in (out / "seed-2/config.yaml").read_text() + (out / "sweep.json").read_text()

    assert "seed-1" in command("sweep", *settings, "--vary", "seed=2").out  # it stays in the ranking
    refused = command("sweep", *settings, "optimizer.lr=0.5", "--vary", "seed=3,1", status=2).err
    assert "holds a run that differs" in refused and not (out / "seed-3").exists()
    command("sweep", *settings, "epochs=2", "--vary", "seed=2")
    assert summary(out / "seed-2")["steps"] == 2 * second["steps"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary", "seed=1,2", "dataset_val=null"], "ranks its runs by validation"),
        (["--vary", "optimizer.lr=1e-4,fast"], "the combination optimizer.lr=fast"),
        (["--vary", "optimizer.rl=1,2", "--vary", "epoch=1,2"], "Did you mean epochs?"),
        (["--vary", "tensor_parallel_dim=1,2"], "the combination tensor_parallel_dim=2"),
        (["--vary", "seed=1,2", "output_dir=out/${seed}"], "depends on a varied key"),
        (["--vary", "seed=1,2", "prompt=Hi"], "trains nothing"),
        (["--vary", "lora.targets=[q_proj,v_proj],[q_prj]"], "the combination lora.targets=[q_prj]"),
        *slow((["--vary", "dataset.column_map={},{messages: nowhere}"], "nowhere")),
    ],
)
def test_every_combination_is_checked_before_one_starts(command, settings, words, message):
    assert message in command("sweep", *settings, *words, status=2).err
    assert not list(Path().iterdir())


def test_a_folder_that_is_in_other_use_is_refused(command, settings):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    assert "holds other files (notes.txt)" in command("sweep", *settings, "--vary", "seed=1,2", status=2).err
    Path("out/sweep.json").write_text('{"tune_sweep": 1, "runs": [{"name": "../elsewhere", "values": {}}]}')
    assert "sweep.json is damaged" in command("report", "out", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("number", "flags"), [(signal.SIGINT, []), (signal.SIGUSR1, ["--nproc_per_node", "2"])])
def test_a_signal_stops_it_and_the_same_command_continues(settings, tmp_path, number, flags):
    words = ["sweep", *flags, *["--standalone"] * bool(flags), *settings, "epochs=30", "--vary", "seed=1,2"]
    process = start_tune(*words, cwd=tmp_path)
    wait_until(lambda: lines(tmp_path / "out/seed-1"), process)
    process.send_signal(number)
    stopped = finish(process, 128 + number)
    assert "The sweep stopped on" in stopped.stderr and "not started" in stopped.stdout
    assert summary(tmp_path / "out/seed-1")["status"] == "stopped" and not (tmp_path / "out/seed-2").exists()
    assert "Resuming from" in tune(*words, cwd=tmp_path).stderr
    assert len(lines(tmp_path / "out/seed-1")) == len(lines(tmp_path / "out/seed-2")) > 0


@pytest.mark.slow
def test_each_run_has_its_own_mirror_from_which_an_empty_disk_continues(command, settings):
    words = ["sweep", *settings, f"sync_to=file://{Path.cwd()}/mirror/", "--vary", "seed=1,2", "--json"]
    ranking = command(*words).out
    assert sorted(path.name for path in Path("mirror").iterdir()) == ["seed-1", "seed-2", "sweep.json"]
    shutil.rmtree("out")
    again = command(*words)
    assert again.out == ranking and again.err.count("already finished") == 2


@pytest.mark.slow
def test_grpo_runs_are_ranked_by_their_held_out_reward(command, settings):
    Path("mine.py").write_text("def ordinal(completion_ids, **_): return [sum(ids) / 100 for ids in completion_ids]")
    grpo = ["grpo.rewards=[mine.ordinal]", "grpo.group_size=4", "grpo.max_new_tokens=3"]
    ranking = json.loads(command("sweep", *settings, *grpo, "--vary", "optimizer.lr=0,3e-2", "--json").out)
    rewards = [summary(run["path"])["scores"]["val_reward"] for run in ranking["runs"]]
    assert ranking["note"] == "Ranked by val_reward, highest first." and rewards[0] > rewards[1]
    assert [run["value"] for run in ranking["runs"]] == rewards


@pytest.mark.slow
def test_on_two_machines(settings, tmp_path):
    flags = ["--nnodes", 2, "--nproc_per_node", 1, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    words = ["sweep", *flags, *settings, "--vary", "seed=1,2"]
    for node in [start_tune(*words, "--node_rank", rank, cwd=tmp_path) for rank in range(2)]:
        assert "Ranked by val_loss" in finish(node).stdout
    assert [summary(tmp_path / "out" / run)["hardware"]["processes"] for run in ("seed-1", "seed-2")] == [2, 2]


@pytest.mark.slow
def test_max_time_is_the_whole_sweeps(command, settings):
    ended = command("sweep", *settings, "max_time=1", "--vary", "seed=1,2", status=142)
    assert "stopped at max_time" in ended.err and not Path("out/seed-2").exists()


@pytest.mark.slow
def test_real_runs_whose_losses_do_not_compare(command, settings):
    ranking = json.loads(command("sweep", *settings, "--vary", "dataset.train_on_input=true,false", "--json").out)
    assert not ranking["ranked"] and [run["rank"] for run in ranking["runs"]] == [None, None]
    command("eval", "out", "dataset_test=null")
    assert json.loads(command("report", "out", "--json").out)["sweeps"][0]["note"].startswith("Ranked by val_exact")


@pytest.mark.slow
def test_the_demos_workbook_is_swept_as_the_docs_say(command, tiny_model, monkeypatch):
    import runpy

    monkeypatch.setattr("sys.argv", ["triage.py", "triage.xlsx"])
    runpy.run_path(str(ROOT / "demo/triage.py"), run_name="__main__")
    words = ["--config", ROOT / "demo/triage.yaml", f"model.path={tiny_model}", "max_steps=2"]
    command("sweep", *words, "--vary", "lora.rank=2,4")
    printed = command("eval", "runs/triage", "eval.metric=macro_f1").out
    assert "majority class" in printed and "final, by class" in printed
