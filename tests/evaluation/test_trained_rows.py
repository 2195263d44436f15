"""Rows that a model was trained on are scored apart, and reach neither its card nor `--fail-below`."""

import json
import shutil
from pathlib import Path

import pytest
import xxhash

from tests.evaluation.answering import read_lines, write_lines
from tests.run.harness import Job, transformers_loss
from tests.support.tiny import make_model

ROWS = [{"prompt": f"question {n}", "completion": "ok", "kind": n % 7} for n in range(30)]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    settings = ("global_batch_size=8", "device=cpu", "max_new_tokens=2", "dataset.system_prompt=S")
    model = make_model(folder / "model", num_hidden_layers=1)
    job = Job(model, write_lines(folder / "rows.jsonl", ROWS), folder / "run", settings)
    job.train("dataset_test.fraction=0.2")
    return job


@pytest.fixture
def run(first, command):
    return Path(shutil.copytree(first.out, "run"))


def prompts(path):
    return {row["prompt"][-1]["content"] for row in read_lines(path.read_text())} if path.exists() else set()


def test_the_record_holds_no_text_and_stays_out_of_the_export(first):
    assert b"question" not in (first.out / "trained_rows.npy").read_bytes()
    assert not list(first.out.glob("final/**/*.npy"))


@pytest.mark.parametrize(
    "settings",
    [
        ["dataset_test.fraction=0.6"],
        ["dataset_test.fraction=0.6", "dataset.system_prompt=T"],
        ["dataset_test.fraction=0.6", "dataset_test.group_by=kind"],
        ["dataset_test.fraction=null", "dataset_test.path=copy.jsonl"],
    ],
)
def test_other_held_out_settings_publish_only_rows_that_were_held_out(command, run, settings):
    write_lines(Path("copy.jsonl"), ROWS[::-1])
    command("eval", run, "--model", "final")
    held = prompts(run / "eval/final.jsonl")
    (final,) = json.loads(command("eval", run, "--model", "final", "--json", *settings).out)
    scored, apart = prompts(run / "eval/final.jsonl"), prompts(run / "eval/trained/final.jsonl")
    assert scored and scored <= held and apart and not apart & held
    assert (final["rows"], final["trained"]["rows"]) == (len(scored), len(apart))
    assert f"answers to {len(scored)} held-out rows" in (run / "final/README.md").read_text()


def test_a_fraction_added_after_training_is_not_published_or_judged(command, run):
    card = (run / "final/README.md").read_text()
    added = ["dataset_test=null", "dataset_val.fraction=0.3"]
    assert "No row was held out" in command("eval", run, *added).out
    assert "nothing to judge" in command("eval", run, *added, "--fail-below", "0", status=2).err
    assert (run / "final/README.md").read_text() == card and not (run / "eval/scores.json").exists()


def test_a_second_finetuning_inherits_what_the_first_trained(command, first, tmp_path):
    seen = next(row for row in ROWS if xxhash.xxh3_64_intdigest(row["prompt"].encode()) < 2**63)
    new = {"messages": [{"role": "user", "content": "new"}, {"role": "assistant", "content": "ok"}]}
    new["messages"].insert(0, {"role": "system", "content": "S"})
    held = write_lines(tmp_path / "held.jsonl", [seen | {"completion": "another"}, new])
    rows = write_lines(tmp_path / "other.jsonl", [{"prompt": "other", "completion": "ok"}])
    second = Job(first.out / "final", rows, tmp_path / "second", first.settings)
    second.train(f"dataset_test.path={held}")  # it inherits the system prompt
    loss = transformers_loss(second.out / "final", write_lines(tmp_path / "new.jsonl", [new]))
    assert second.summary()["scores"]["test_loss"] == pytest.approx(loss, rel=1e-5)
    command("eval", second.out)
    assert prompts(second.out / "eval/final.jsonl") == {"new"}
    assert prompts(second.out / "eval/trained/final.jsonl") == {seen["prompt"]}


def test_a_run_continued_with_a_new_fraction_reports_no_loss_on_trained_rows(first, run):
    job = first.at(run).plus("dataset_test.fraction=0.2", "dataset_val.fraction=0.3")
    log = job.train(f"resume_from_checkpoint={job.checkpoint(job.saved_steps()[-1])}").log
    assert "there is no val_loss" in log and "val_loss" not in job.summary()["scores"]
    assert "validation loss" not in (run / "final/README.md").read_text()
    assert "already finished" in str(job.attempt().ending)
