import json
import signal
from functools import partial

import pytest

from tests.run.harness import assert_same_weights, transformers_loss
from tests.support.tiers import slow
from tests.support.tiny import make_chats
from tuner.config import load_config
from tuner.core import ranks
from tuner.errors import Finished, RunError, Stopped, UserError
from tuner.training.engine import Engine


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, []),
        (2, []),
        *slow((3, []), (2, ["tensor_parallel_dim=2"]), (4, ["pipeline_parallel_dim=2", "context_parallel_dim=2"])),
    ],
    ids=["one process", "dp2", "dp3", "tp2", "pp2 x cp2"],
)
def test_validation_is_exact_before_during_and_after_training(job, unbroken, held_out, ranks, layout):
    job.train(f"dataset_val.path={held_out}", "run_val_every_n_steps=4", *layout, ranks=ranks)
    assert [line["step"] for line in job.lines() if "val_loss" in line] == [4, 6]
    scores = job.summary()["scores"]
    assert scores["initial_val_loss"] == pytest.approx(transformers_loss(job.model, held_out), rel=1e-5)
    assert job.lines()[-1]["val_loss"] == pytest.approx(transformers_loss(job.out / "final", held_out), rel=1e-5)
    assert job.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)  # validating trains nothing


@pytest.fixture
def overfitting(job, held_out, tmp_path):
    """Four rows, over and over: the validation loss falls and then rises."""
    return job.plus(
        f"dataset.path={make_chats(tmp_path / 'four.jsonl', rows=4)}",
        f"dataset_val.path={held_out}",
        f"dataset_test.path={make_chats(tmp_path / 'test.jsonl', rows=5, seed=2)}",
        "optimizer.lr=5e-2",
        "lr_scheduler.name=constant",
        "epochs=40",
        "run_val_every_n_steps=2",
        "early_stopping_patience=2",
    )


def test_early_stopping_and_the_best_model(overfitting, held_out, tmp_path):
    job = overfitting
    assert "Stopping early" in job.train(ranks=2).log
    losses = {line["step"]: line["val_loss"] for line in job.lines() if "val_loss" in line}
    best, scores = min(losses, key=losses.get), job.summary()["scores"]
    assert job.column("step")[-1] == best + 4 < 40
    assert scores["best_step"] == json.loads((job.out / "best" / "training.json").read_text())["step"] == best
    assert transformers_loss(job.out / "best", held_out) == pytest.approx(losses[best], rel=1e-5)
    assert transformers_loss(job.out / "final", held_out) == pytest.approx(losses[best + 4], rel=1e-5)
    assert transformers_loss(job.out / "best", tmp_path / "test.jsonl") == pytest.approx(scores["test_loss"], rel=1e-5)
    job.attempt().ended(Finished)
    job.train("early_stopping_patience=3")
    assert job.column("step")[-1] >= best + 6


def test_the_best_model_and_patience_survive_a_stop(overfitting, tmp_path):
    whole = overfitting.at(tmp_path / "whole")
    whole.train()
    overfitting.stop_after(whole.summary()["steps"] - 1)
    assert "before training" not in overfitting.train().log
    assert overfitting.summary()["scores"] == whole.summary()["scores"]
    assert_same_weights(overfitting.out / "best", whole.out / "best")


def test_a_finished_run_that_is_made_longer_is_as_patient_as_an_unbroken_one(job, held_out):
    """No validation gains 9, so an unbroken run stops at its second one, after step 4."""
    job = job.plus(f"dataset_val.path={held_out}", "run_val_every_n_steps=2", "save_at_end=true")
    job = job.plus("early_stopping_patience=2", "early_stopping_min_delta=9")
    job.train("max_steps=3")
    job.train()
    assert job.column("step") == [1, 2, 3, 4]


def _signal_in_pass(wanted, number, patch):
    """A fault: the last rank gets a signal after the first round of the `wanted`th held-out pass."""
    evaluate, passes = Engine.evaluate, []

    def watched(rounds):
        for index, micro_batches in enumerate(rounds):
            assert len(passes) != wanted or index == 0, "the pass went on after the signal"
            yield micro_batches
            if len(passes) == wanted and ranks.rank() == ranks.world_size() - 1:
                signal.raise_signal(number)

    patch.setattr(Engine, "evaluate", lambda engine, rounds: passes.append(0) or evaluate(engine, watched(rounds)))


def test_a_signal_cuts_each_held_out_pass_short_and_the_next_launch_makes_it_up(job, tmp_path):
    val, test = (make_chats(tmp_path / f"{seed}.jsonl", rows=33, seed=seed) for seed in (1, 2))  # two rounds each
    job = job.plus(f"dataset_val.path={val}", f"dataset_test.path={test}", "run_val_every_n_steps=1", "max_steps=2")
    (whole := job.at(tmp_path / "whole")).train()

    def interrupt(held_out_pass, number=signal.SIGTERM, **how):
        return job.attempt(faults=[partial(_signal_in_pass, held_out_pass, number)], **how)

    interrupt(1, ranks=2).ended(Stopped, "nothing new to save")
    interrupt(2, signal.SIGUSR1).ended(Stopped, "Stopped after step 1")
    assert job.saved_steps() == [1] and job.column("val_loss") == [None]
    interrupt(1, signal.SIGUSR1).ended(RunError, "would get no further")  # so a job script does not queue it again
    interrupt(3).ended(Stopped, "Stopped after step 2")  # in the test pass
    job.train()
    assert job.column("val_loss") == whole.column("val_loss")
    assert job.summary()["scores"] == whole.summary()["scores"]
    assert_same_weights(job.out / "best", whole.out / "best")


def test_without_a_best_model_the_test_rows_score_the_final_one(job, held_out):
    job.train(f"dataset_test.path={held_out}", "max_steps=2")
    assert job.summary()["scores"]["test_loss"] == pytest.approx(
        transformers_loss(job.out / "final", held_out), rel=1e-5
    )
    assert not (job.out / "best").exists()


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ("run_val_every_n_steps=2", "no rows to validate on"),
        ("early_stopping_patience=2", "nothing is validated"),
        ("early_stopping_min_delta=0.1", "early stopping is off"),
        ("max_time=soon", "not a length of time"),
        ("step_timeout=0", "not a length of time"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(job, setting, phrase):
    with pytest.raises(UserError, match=phrase):
        load_config(None, job.overrides(setting))
