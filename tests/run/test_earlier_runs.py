"""Whole run folders that the first release left when it was stopped. The oracle is that release's unbroken run."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file

from tests.evaluation.answering import read_lines
from tests.run.harness import Job, contents, edited_recipe, weights
from tuner.checkpoint import checkpoint_format
from tuner.cli.main import main
from tuner.config import bundled, load_config
from tuner.errors import Finished, UserError

RUNS = Path(__file__).parents[1] / "fixtures" / "format_1" / "runs"
UNBROKEN = json.loads((RUNS / "unbroken.json").read_text())


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """The job that made a folder, in a copy of the place where it ran."""
    monkeypatch.chdir(shutil.copytree(RUNS, tmp_path / "runs"))
    return lambda name: Job(Path("base"), Path(f"{name}.jsonl"), Path(name), tuple(UNBROKEN[name]["settings"]))


def evaluate(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["eval", *words, "--model", "final", "--json", "max_new_tokens=2"]) == status
    out, err = capsys.readouterr()
    return json.loads(out)[0] if status == 0 else err


def rewrite_record(job, change):
    record = json.loads((job.out / "run.json").read_text())
    change(record["identity"])
    (job.out / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("name", ["supervised", "dpo", "dpo_lora"])
def test_the_same_command_gives_the_same_losses_and_export(earlier, name, capsys):
    job, unbroken = earlier(name), UNBROKEN[name]
    assert main(["report", name]) == 0
    log = job.train(recipe=unbroken["recipe"]).log
    assert "after step 2" in log and "Changed since" not in log
    assert job.column("lr") == unbroken["rates"]
    assert job.column("loss") == pytest.approx(unbroken["losses"], rel=1e-5)
    assert job.summary()["scores"]["test_loss"] == pytest.approx(unbroken["scores"]["test_loss"], rel=1e-5)
    torch.testing.assert_close(weights(job.out / "final"), load_file(f"{name}.final.safetensors"), rtol=0, atol=1e-4)
    job.attempt(recipe=unbroken["recipe"]).ended(Finished)
    scored = evaluate(capsys, name)
    assert scored["rows"] == job.summary()["inputs"]["data"]["test"][0]["rows"] and "trained" not in scored
    assert main(["report", name]) == 0


def test_a_run_whose_split_is_corrected_is_refused_once_and_then_continues(earlier, capsys):
    job = earlier("chat_log")
    before = contents(job.out)
    way_on = f"resume_from_checkpoint={job.checkpoint(2)}"
    job.attempt().ended(UserError, "earlier version", "continue or repeat", way_on, "tune export")
    assert contents(job.out) == before
    assert main(["export", str(job.checkpoint(2)), "kept"]) == 0 and main(["report", "chat_log"]) == 0

    log = job.train(way_on).log
    assert job.column("loss")[:2] == pytest.approx(UNBROKEN["chat_log"]["losses"][:2]) and len(job.lines()) > 2
    # Under the earlier split, some row of every conversation was trained.
    assert "the same prompt is trained, so not scored" in log and evaluate(capsys, "chat_log")["trained"]["rows"]
    job.attempt(way_on).ended(Finished)
    job.attempt().ended(Finished)


def test_changed_files_are_not_taken_for_a_correction(earlier):
    job = earlier("supervised")
    job.data.write_text(job.data.read_text().replace("+", "-"))
    assert "earlier version" not in str(job.attempt().ended(UserError, "dataset gives other tokens").ending)


def test_a_run_without_a_record_is_scored_by_reading_its_files_again(earlier, capsys):
    assert main(["export", "supervised/checkpoints/step_2", "supervised/final"]) == 0
    inputs = earlier("supervised").summary()["inputs"]["data"]
    whole = ["supervised", "dataset_test.fraction=null", "dataset_test.path=all.jsonl"]
    shutil.copy("supervised.jsonl", "all.jsonl")
    assert evaluate(capsys, *whole, "--fail-below", "0")["trained"]["rows"] == inputs["train"][0]["rows"]

    shutil.rmtree("supervised/eval")
    Path("supervised.jsonl").rename("moved.jsonl")
    assert "It is not known which rows" in evaluate(capsys, *whole, "--fail-below", "0", status=2)
    evaluate(capsys, *whole)
    assert not Path("supervised/eval/scores.json").exists()
    assert evaluate(capsys, *whole, "dataset.path=moved.jsonl")["trained"]["rows"] == inputs["train"][0]["rows"]


def test_answers_that_an_earlier_chat_log_trained_inside_longer_rows_are_scored_apart(earlier, capsys):

    assert main(["export", "chat_log/checkpoints/step_2", "chat_log/final"]) == 0
    chats = [[turn["content"] for turn in row["messages"]] for row in read_lines(Path("chat_log.jsonl").read_text())]
    trained = [chat for chat in chats if xxhash.xxh3_64_intdigest(" ".join(chat[:-1]).encode()) < 0.75 * 2**64]
    unseen = [chat for chat in chats if not any(other[: len(chat)] == chat for other in trained)]
    scored = evaluate(capsys, "chat_log", "dataset_test.fraction=null", "dataset_test.path=chat_log.jsonl")
    assert (scored["rows"], scored["trained"]["rows"]) == (len(unseen), len(chats) - len(unseen))
    assert len(unseen) < len(chats) - len(trained)


def test_a_bundled_recipe_is_known_by_its_name_and_a_copy_by_its_code(earlier, tmp_path, monkeypatch):
    edit = ("import tuner\n", "import tuner\n\nRELEASE = 2\n")
    later = edited_recipe(tmp_path / "full_finetune_distributed.py", edit)
    job = earlier("supervised")
    job.attempt(recipe=later).ended(UserError, "the recipe's code has changed")
    monkeypatch.setattr(bundled, "recipes", lambda: {later.stem: later})
    assert "after step 2" in job.train().log


def test_a_default_that_has_changed_is_kept_and_a_removed_setting_is_not(earlier):
    job = earlier("supervised")
    rewrite_record(job, lambda identity: identity["settings"].update({"clip_grad_norm": None, "dataset.weight": 2.0}))
    cfg = load_config(None, job.overrides())
    assert (cfg.clip_grad_norm, cfg.dataset[0].weight) == (None, 2.0)
    assert load_config(None, job.overrides("clip_grad_norm=3")).clip_grad_norm == 3
    assert load_config(None, job.at(Path("new")).overrides()).clip_grad_norm == 1
    without_rate = replace(job, settings=tuple(each for each in job.settings if not each.startswith("optimizer.lr")))
    without_rate.attempt().ended(UserError, "and was 0.03")


def test_a_run_continued_in_another_folder_hands_its_defaults_on(earlier):
    job = earlier("dpo").at(Path("new"))
    job.stop_after(3, "resume_from_checkpoint=dpo/checkpoints/step_2", recipe="dpo")
    job.train(recipe="dpo")
    assert job.column("lr") == UNBROKEN["dpo"]["rates"]


def test_all_linear_means_the_layers_that_the_checkpoint_adapts(job):

    job = job.plus("lora.rank=2")
    job.stop_after(1, "lora.targets=[q_proj]")
    # As if a release had found no other linear layer in this model.
    manifest = checkpoint_format.read_manifest(job.checkpoint(1)).manifest
    manifest["identity"]["settings"]["lora.targets"] = ["all-linear"]
    checkpoint_format.write_manifest(job.checkpoint(1), manifest)
    rewrite_record(job, lambda identity: identity.update(manifest["identity"]))
    job.train("max_steps=2")
    assert {name.split(".")[-3] for name in weights(job.out / "final" / "adapter")} == {"q_proj"}
