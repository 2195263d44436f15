"""Which recipe a config implies, and that no recipe ignores another's keys."""

import json

import pytest

from tests.objectives.helpers import job_of
from tests.run.harness import Job, assert_same_weights
from tuner.cli.main import _status_of
from tuner.config import bundled, load_config
from tuner.errors import UserError
from tuner.launch.recipe_loader import with_recipe

SUPERVISED = "full_finetune_distributed"


def choose(recipe, settings):
    return with_recipe(recipe, load_config(None, f"model.path=m {settings} dataset.path=d".split())).recipe.name


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [("", SUPERVISED), ("dpo.beta=0.1", "dpo"), ("dataset.format=preference", "dpo"), ("teacher.path=t", "distill")],
)
def test_the_config_implies_a_recipe(settings, recipe):
    assert choose(None, settings) == recipe


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        (SUPERVISED, "dpo.beta=0.1", "dpo.beta is 0.1.*does not train on preference pairs"),
        (SUPERVISED, "teacher.path=t", "teacher.path is t.*uses no teacher"),
        (SUPERVISED, "kd_ratio=0.5", "kd_ratio is 0.5.*no teacher"),
        ("dpo", "teacher.path=t", "teacher.path is t.*this run is DPO"),
        ("dpo", "dataset.packed=true", "dataset.packed is true"),
        ("dpo", "dataset.train_on_input=true", "dataset.train_on_input is true"),
        ("dpo", "dataset.format=alpaca", "dataset.format is alpaca"),
        ("distill", "", "teacher.path is not set"),
        ("distill", "dpo.label_smoothing=0.1", "dpo.label_smoothing is 0.1"),
    ],
)
def test_a_key_of_another_recipe_is_refused(recipe, settings, message):
    with pytest.raises(UserError, match=message):
        choose(recipe, settings)


@pytest.mark.parametrize("key", ["dpo.beta=0.2", "teacher.path=t"])
def test_the_calls_of_a_copied_recipe_refuse_it_too(student, files, tmp_path, key):
    source = bundled.recipes()[SUPERVISED].read_text()
    (tmp_path / "old.py").write_text(source.replace("import tuner", "import tuner as t").replace("tuner.", "t."))
    job = job_of(student, files / "chats_train.jsonl", tmp_path / "run", key)
    job.attempt(recipe=tmp_path / "old.py").ended(UserError, key.replace("=", " is "), "the recipe old")
    assert not job.out.exists()


def test_the_saved_config_of_a_run_without_dpo_keys_implies_dpo(student, files, tmp_path):
    job = job_of(student, files / "pairs_train.jsonl", tmp_path / "run", "max_steps=1")
    job.train(recipe="dpo")
    assert with_recipe(None, load_config(job.out / "config.yaml")).recipe.name == "dpo"


@pytest.mark.parametrize(
    ("recipe", "settings", "rate"),
    [
        ("dpo", "", 5e-7),
        (None, "dpo.beta=0.1 lora.rank=2", 5e-6),
        ("dpo", "optimizer.lr=2e-5", 2e-5),
        (None, "lora.rank=2", 2e-4),
    ],
)
def test_each_method_has_its_own_default_rate(recipe, settings, rate):
    cfg = load_config(None, f"model.path=m {settings} dataset.path=d".split())
    assert with_recipe(recipe, cfg).optimizer.lr == rate


def test_a_copy_of_the_dpo_recipe_trains_at_that_rate_too(student, files, tmp_path):
    (tmp_path / "mine.py").write_text(bundled.recipes()["dpo"].read_text())
    job = Job(student, files / "pairs_train.jsonl", tmp_path / "copy", ("device=cpu", "max_steps=1"))
    job = job.plus("lr_scheduler.name=constant", "save_at_end=false")
    job.train(recipe=tmp_path / "mine.py")
    job.at(tmp_path / "explicit").train("optimizer.lr=5e-7", recipe="dpo")
    assert job.column("lr") == [5e-7] and load_config(job.out / "config.yaml").optimizer.lr == 5e-7
    assert_same_weights(job.out / "final", tmp_path / "explicit" / "final")


def test_tune_validate_checks_the_teacher_against_the_layout(student, capsys):
    overrides = f"teacher.path={student}", "pipeline_parallel_dim=5"
    assert _status_of(["validate", "llama1b_distill", *overrides]) == 2
    assert "the teacher shares the layout" in capsys.readouterr().err


@pytest.mark.parametrize("choice", ["--recipe=dpo", "dpo.beta=0.1"])
def test_tune_data_shows_pairs(student, files, capsys, choice):
    rows = f"dataset.path={files / 'pairs_val.jsonl'}"
    assert _status_of(["data", "--json", choice, f"model.path={student}", rows]) == 0
    assert [json.loads(line)["side"] for line in capsys.readouterr().out.splitlines()] == ["chosen", "rejected"] * 3
