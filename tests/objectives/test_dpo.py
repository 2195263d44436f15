"""DPO's reference: what it is, when it is computed, and when the cache may answer for it."""

import math
import shutil

import pytest

from tests.data.helpers import write_rows
from tests.objectives.helpers import copy_model, job_of, make_adapter, make_pairs, read_rows
from tests.run.harness import assert_same_weights
from tests.support.ranks import run_ranks
from tests.support.tiny import make_model
from tuner.config import bundled
from tuner.errors import UserError

LN_2 = pytest.approx(math.log(2), abs=1e-6)
CALL = "        tuner.compute_reference(engine, sampler, output)\n"


@pytest.fixture
def job(student, files, tmp_path):
    return job_of(student, files / "pairs_train.jsonl", tmp_path / "run", "dpo.beta=0.3")


def _train(job):
    return job.train().log


def test_a_short_run_scores_only_its_own_pairs_and_a_longer_one_the_rest(job, tmp_path):
    job = job.plus("shuffle=true")
    assert "scoring 4 pairs" in job.train("max_steps=1").log
    assert "scoring 5 pairs" in job.train("epochs=2").log  # from the starting model, though step 1 is restored

    shutil.rmtree(tmp_path / "cache")
    unbroken = job.at(tmp_path / "unbroken")
    assert "scoring 9 pairs" in unbroken.train("epochs=2").log
    assert_same_weights(job.out / "final", unbroken.out / "final")


def test_a_resume_that_lost_the_cache_still_ends_with_the_same_bits(job, tmp_path):
    job = job.plus("shuffle=true", "epochs=2")
    job.stop_after(4)
    shutil.rmtree(tmp_path / "cache")
    assert "scoring" in job.train().log
    shutil.rmtree(tmp_path / "cache")
    job.at(tmp_path / "unbroken").train()
    assert_same_weights(job.out / "final", tmp_path / "unbroken" / "final")


def test_another_layout_and_other_training_settings_reuse_the_cache(job, tmp_path):
    job.train("max_steps=2")
    other = job.at(tmp_path / "other").plus("max_steps=2", "dpo.beta=0.1", "optimizer.lr=1e-4", "tensor_parallel_dim=2")
    log = run_ranks(2, _train, other)[0]
    assert "8 pairs from the cache" in log and "scoring" not in log
    assert other.column("loss")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_the_cache_never_answers_for_another_starting_model_or_other_tokens(job, student, adapter, tmp_path):
    job = job.plus("max_steps=1", "save_at_end=false")
    own_adapter = shutil.copytree(adapter, tmp_path / "adapter")
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in read_rows(job.data)]

    def starts_at_ln_2(name, *changes):
        run = job.at(tmp_path / f"run_{name}")
        assert "scoring 4 pairs" in run.train(*changes).log, name
        assert run.column("loss") == [LN_2], name

    starts_at_ln_2("first")
    starts_at_ln_2("weights", f"model.path={make_model(tmp_path / 'weights', seed=5, num_hidden_layers=2)}")
    starts_at_ln_2("config", f"model.path={copy_model(student, tmp_path / 'config', rms_norm_eps=0.1)}")
    starts_at_ln_2("precision", "dtype=bf16")
    starts_at_ln_2("transform", "lora.quantize_base=true")
    starts_at_ln_2("sides", f"dataset.path={write_rows(tmp_path / 'swapped.jsonl', swapped)}")
    starts_at_ln_2("adapter", f"lora.adapter={own_adapter}")
    make_adapter(student, own_adapter, seed=1)
    starts_at_ln_2("same_path", f"lora.adapter={own_adapter}")


def test_the_cache_notices_a_recipes_own_modules_and_its_settings_from_the_environment(job, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(bundled.recipes()["dpo"].read_text() + "\nimport my_model_edit\n")
    job = job.plus("max_steps=1", "save_at_end=false", "custom.scale=${oc.env:SCALE}")

    def is_scored_again(name, module, scale):
        (tmp_path / "my_model_edit.py").write_text(module)
        monkeypatch.setenv("SCALE", scale)
        return "scoring 4 pairs" in job.at(tmp_path / name).train(recipe=tmp_path / "mine.py").log

    assert is_scored_again("first", "A = 1", "1")
    assert not is_scored_again("same", "A = 1", "1")
    assert is_scored_again("edited", "A = 2", "1")
    assert is_scored_again("variable", "A = 2", "2")


def test_a_record_that_a_kill_tore_is_scored_again(job, tmp_path):
    job.train("max_steps=1")
    [file] = (path for path in (tmp_path / "cache" / "reference").iterdir() if not path.suffix)
    file.write_bytes(file.read_bytes()[:-5])
    again = job.at(tmp_path / "again")
    log = again.train("max_steps=1").log
    assert "3 pairs from the cache" in log and "scoring 1 pair " in log
    assert again.column("loss") == [LN_2]
    assert "scoring" not in job.at(tmp_path / "third").train("max_steps=1").log


def test_the_reference_has_no_dropout_and_held_out_pairs_report_their_rewards(job, student, files, tmp_path):
    model = copy_model(student, tmp_path / "model", attention_dropout=0.5)
    test = make_pairs(tmp_path / "test.jsonl", 2, seed=2)
    held_out = f"dataset_val.path={files / 'pairs_val.jsonl'}", f"dataset_test.path={test}"
    log = job.train(f"model.path={model}", *held_out, "optimizer.lr=0", "max_steps=1").log
    assert job.column("loss") != [LN_2]  # the policy has it
    scores = job.summary()["scores"]
    assert [scores["val_loss"], scores["test_loss"]] == [LN_2, LN_2]
    assert scores["val_reward_margin"] == scores["test_reward_margin"] == 0
    assert "val_reward_accuracy 0.0000  val_reward_margin 0.0000" in log


def test_label_smoothing_mixes_in_the_loss_of_the_other_preference(job):
    job.train("dpo.label_smoothing=0.2", "global_batch_size=1", "max_steps=3")
    for loss, margin in zip(job.column("loss"), job.column("reward_margin"), strict=True):
        assert loss == pytest.approx(0.8 * math.log1p(math.exp(-margin)) + 0.2 * math.log1p(math.exp(margin)))
    assert abs(job.column("reward_margin")[-1]) > 0.01


def test_a_resume_refuses_another_beta(job):
    job.train("max_steps=1")
    job.attempt("dpo.beta=0.5").ended(UserError, "dpo.beta is 0.5", "was 0.3")


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({CALL: ""}, "never calls tuner.compute_reference"),
        ({CALL: "", "            for micro": f"    {CALL}            for micro"}, "compute_reference after tuner.Run"),
    ],
)
def test_a_recipe_that_misplaces_the_reference_is_refused(job, tmp_path, changes, refusal):
    source = bundled.recipes()["dpo"].read_text()
    for old, new in changes.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "mine.py").write_text(source)
    job.attempt(recipe=tmp_path / "mine.py").ended(UserError, refusal)
