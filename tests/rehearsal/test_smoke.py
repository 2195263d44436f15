"""`tune run --smoke`."""

import json
import re

import pytest

from tests.support.command import ROOT, tune
from tuner.cli.main import main

RECIPE = (ROOT / "recipes" / "full_finetune_distributed.py").read_text()


def write_rows(path, lengths):
    rows = [[{"role": "user", "content": str(n)}, {"role": "assistant", "content": "a" * n}] for n in lengths]
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


def test_it_tries_the_longest_rows_a_validation_a_save_and_an_export(tiny_model, tmp_path, capsys):
    rows, seen = write_rows(tmp_path / "rows.jsonl", range(10, 110)), tmp_path / "seen.jsonl"
    held = write_rows(tmp_path / "val.jsonl", range(1, 10))
    noting = (
        f"print([row for b in micro_batches for row in b.row_ids], file=open({str(seen)!r}, 'a'), flush=True)\n"
        "                loss = engine"
    )
    listing = "run.export()\n            print(sorted(p.name for p in output.folder.root.glob('[cf]*/*')))"
    (tmp_path / "mine.py").write_text(RECIPE.replace("loss = engine", noting).replace("run.export()", listing))
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "notes.txt").write_text("mine")
    job = [f"model.path={tiny_model}", f"dataset.path={rows}", f"dataset_val.path={held}", "global_batch_size=2"]
    assert main(["run", "--smoke", str(tmp_path / "mine.py"), *job, "shuffle=false", f"output_dir={tmp_path}/run"]) == 0

    out = capsys.readouterr().out
    assert [sorted(json.loads(line)) for line in seen.read_text().splitlines()] == [[98, 99], [0, 1], [2, 3], [98, 99]]
    assert "'model.safetensors'" in out and re.findall(r"'step_\d+'", out) == ["'step_3'"]
    assert re.search(r"longest row +133 tokens", out)  # 109 + 3 characters, and 21 tokens of ChatML
    assert re.search(r"projected time .* for 50 steps", out) and "a validation" in out and "peak memory" in out
    assert not list(tmp_path.glob("*smoke-*")) and [file.name for file in (tmp_path / "run").iterdir()] == ["notes.txt"]


def test_a_recipes_own_run_and_sampler_are_tried_for_four_steps(tiny_model, subclassing_recipe, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", range(10, 30))
    job = [f"model.path={tiny_model}", f"dataset.path={rows}", "global_batch_size=2", f"output_dir={tmp_path}/run"]
    assert main(["run", "--smoke", str(subclassing_recipe), *job]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"mine step (\d+)", out) == ["1", "2", "3", "4"]
    assert re.search(r"projected time .* for 10 steps", out) and not list(tmp_path.glob("run*"))


@pytest.mark.slow
def test_on_several_processes_it_reports_once_and_leaves_nothing(tiny_model, chats, tmp_path):
    job = [f"model.path={tiny_model}", f"dataset.path={chats}", f"output_dir={tmp_path}/runs/first"]
    assert tune("run", "--smoke", "--nproc_per_node=2", *job).stdout.count("projected time") == 1
    assert not list(tmp_path.iterdir())


def test_a_failure_keeps_its_status_and_leaves_nothing(tiny_model, chats, tmp_path, capsys):
    job = [f"model.path={tiny_model}", f"dataset.path={chats}", f"output_dir={tmp_path}/run", "optimizer.lr=1e30"]
    assert main(["run", "--smoke", *job]) == 1
    assert "passed" not in capsys.readouterr().out and not list(tmp_path.iterdir())
