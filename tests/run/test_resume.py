import json
import shutil
from dataclasses import replace

import pytest
import torch

from tests.run.harness import assert_same_weights, at_step, contents, edited_recipe, weights
from tests.support.tiers import slow
from tests.support.tiny import make_chats, make_model
from tuner.cli.main import main
from tuner.errors import Finished, UserError


class SlowingDown(torch.optim.SGD):
    """Counts its steps in `param_groups`, as Prodigy and the schedule-free optimizers do."""

    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            group["lr"] /= group["steps"]
        super().step()


def test_a_stopped_run_continues_as_if_never_stopped(stopped, unbroken):
    assert stopped.summary()["status"] == "stopped"
    assert "step_3, after step 3 of 6" in stopped.train().log
    assert_same_weights(stopped.out / "final", unbroken.out / "final")
    for key in ("step", "loss", "grad_norm", "lr", "tokens"):
        assert stopped.column(key) == unbroken.column(key)


@pytest.fixture(scope="module")
def saved_under_tp2_dp2(unbroken, tmp_path_factory):
    job = unbroken.at(tmp_path_factory.mktemp("tp2_dp2") / "out")
    job.stop_after(3, "tensor_parallel_dim=2", "save_every_n_steps=2", ranks=4)
    return job


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, ["pipeline_parallel_dim=2"]), (1, []), *slow((3, []), (2, ["data_parallel_replicate_dim=2"]))],
    ids=["pp2", "one process", "dp3", "ddp2"],
)
def test_resumes_on_another_layout(saved_under_tp2_dp2, job, unbroken, ranks, layout, tmp_path):
    shutil.copytree(saved_under_tp2_dp2.out, job.out)
    assert "after step 3 of 6" in job.train(*layout, ranks=ranks).log
    assert job.column("loss") == pytest.approx(unbroken.column("loss"), abs=1e-5, rel=0)
    assert job.column("grad_norm") == pytest.approx(unbroken.column("grad_norm"), rel=1e-4)
    assert main(["export", str(job.checkpoint(6)), str(tmp_path / "again")]) == 0  # that layout's save is whole, too
    assert_same_weights(tmp_path / "again", job.out / "final")


@pytest.mark.parametrize(
    "settings",
    [
        ["dtype=bf16"],
        [f"optimizer._component_={__name__}.SlowingDown"],
        *slow(
            ["optimizer._component_=torch.optim.SGD", "optimizer.momentum=0.9"],
            ["optimizer._component_=torch.optim.NAdam"],
            ["optimizer._component_=torch.optim.Adafactor"],
        ),
    ],
    ids=lambda settings: settings[0].rpartition("=")[2],
)
def test_other_optimizer_states_resume_exactly(job, settings, tmp_path):
    job = job.plus("max_steps=4", *settings)
    whole = job.at(tmp_path / "whole")
    whole.train()
    job.stop_after(2)
    job.train()
    assert_same_weights(job.out / "final", whole.out / "final")


def test_state_of_another_shape_resumes_wherever_weights_are_whole(job, tmp_path):
    job = job.plus("max_steps=4", "optimizer._component_=torch.optim.Adafactor")
    whole = job.at(tmp_path / "whole")
    whole.train()
    job.stop_after(1, "pipeline_parallel_dim=2", ranks=2)
    job.stop_after(2, "data_parallel_replicate_dim=2", ranks=2)
    job.train()
    assert job.column("loss") == pytest.approx(whole.column("loss"), abs=1e-5, rel=0)


class Hoarder(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("history", []).append(parameter.grad.clone())
        super().step()


def test_state_that_cannot_be_saved_is_refused_at_the_first_step(job):
    job = job.plus(f"optimizer._component_={__name__}.Hoarder")
    job.attempt().ended(UserError, "`history`", "save_at_end=false")
    assert job.column("step") == [1]
    job.train("save_every_n_minutes=null", "save_at_end=false", "max_steps=2")


def test_model_data_recipe_and_folder_may_move(stopped, unbroken, tmp_path):
    moved = replace(
        stopped,
        model=shutil.copytree(stopped.model, tmp_path / "model"),
        data=shutil.copy(stopped.data, tmp_path / "rows.jsonl"),
        out=stopped.out.rename(tmp_path / "elsewhere"),
    )
    recipe = edited_recipe(
        tmp_path / "mine.py", ("import tuner\n", "import tuner  # a comment\n\n"), ("Finetune every", "Tune every")
    )
    assert "after step 3" in moved.train("log_every_n_steps=2", "dtype=fp32", recipe=recipe).log
    assert_same_weights(moved.out / "final", unbroken.out / "final")


@pytest.mark.parametrize("state", ["stopped", "finished"])
def test_a_changed_training_is_refused_by_name(state, request, tmp_path):
    job = request.getfixturevalue(state)
    other_model = make_model(tmp_path / "other", seed=1, attention_dropout=0.1, num_hidden_layers=2)
    reconfigured = shutil.copytree(job.model, tmp_path / "reconfigured")
    config = json.loads((reconfigured / "config.json").read_text())
    (reconfigured / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.2}))
    changes = {
        "optimizer.lr=1e-2": "optimizer.lr is 0.01",
        "optimizer.weight_decay=0.1": "and was unset",
        "seed=1": "seed is 1",
        "clip_grad_norm=null": "clip_grad_norm is null",
        "custom.alpha=2": "custom.alpha is 2",
        "global_batch_size=6": "a step has 6 rows, and had 4",
        "dtype=bf16": "and was fp32",
        f"model.path={other_model}": "other weights",
        f"model.path={reconfigured}": "differs in attention_dropout",
        f"dataset.path={make_chats(tmp_path / 'other.jsonl', seed=5)}": "dataset gives other tokens",
    }
    before = contents(job.out)
    for change, phrase in changes.items():
        job.attempt(change).ended(UserError, phrase, "new output_dir", "resume_from_checkpoint=")
    recipe = edited_recipe(tmp_path / "full_finetune_distributed.py", ("loss=loss", "loss=2 * loss"))
    job.attempt(recipe=recipe).ended(UserError, "the recipe's code has changed")
    assert contents(job.out) == before


def test_a_batch_that_follows_the_world_size_is_a_change(job):
    job = job.plus("global_batch_size=null", "batch_size=4")
    job.stop_after(1)
    job.attempt(ranks=2).ended(UserError, "a step has 8 rows", "global_batch_size=4")
    assert "after step 1" in job.train("global_batch_size=4", "max_steps=2").log


def test_a_finished_run_says_so_and_changes_nothing(finished):
    before = contents(finished.out)
    finished.attempt().ended(Finished, "already finished", str(finished.out / "final"))
    finished.attempt("tensor_parallel_dim=2", ranks=2).ended(Finished)
    finished.attempt(f"resume_from_checkpoint={finished.checkpoint(6)}").ended(Finished)
    finished.attempt("export_dtype=bf16").ended(UserError, "tune export", "--dtype bf16")
    finished.attempt("max_steps=3").ended(UserError, "past the 3 steps")
    assert contents(finished.out) == before


def test_the_saved_config_repeats_the_run(finished):
    assert main(["validate", str(finished.out / "config.yaml")]) == 0
    from tuner.config import load_config
    from tuner.launch.worker import run_recipe

    with pytest.raises(Finished):
        run_recipe(None, load_config(str(finished.out / "config.yaml"), [f"output_dir={finished.out}"]))


def test_a_finished_run_can_be_made_longer(job, tmp_path):
    job = job.plus("lr_scheduler.name=constant")
    longer = job.at(tmp_path / "longer")
    longer.train("epochs=2")
    job.train("max_steps=4")
    (job.out / "final" / "notes.txt").write_text("mine")
    assert "after step 4 of 12" in job.train("epochs=2").log
    assert_same_weights(job.out / "final", longer.out / "final")
    assert job.column("step") == list(range(1, 13))
    assert (job.out / "superseded" / "final_step_4" / "notes.txt").read_text() == "mine"


def test_a_finished_run_without_a_checkpoint_keeps_its_metrics_when_it_starts_again(job):
    job.train("max_steps=1", "save_at_end=false")
    earlier = (job.out / "logs" / "metrics.jsonl").read_bytes()
    assert "starts again from its first step" in job.train("max_steps=2").log
    assert [path.read_bytes() for path in job.out.glob("superseded/metrics*")] == [earlier]


def test_turning_amsgrad_on_starts_the_optimizer_afresh(unbroken, job):
    log = job.train(f"resume_from_checkpoint={unbroken.checkpoint(4)}", "optimizer.amsgrad=true").log
    assert "AdamW with amsgrad starts afresh" in log


def test_a_deleted_export_is_made_again(finished, unbroken):
    shutil.rmtree(finished.out / "final")
    assert "after step 6 of 6" in finished.train().log
    assert_same_weights(finished.out / "final", unbroken.out / "final")


def test_with_a_path_new_settings_win_and_are_logged(unbroken, job, tmp_path):
    before = contents(unbroken.out)
    log = job.train(f"resume_from_checkpoint={unbroken.checkpoint(2)}", "optimizer.lr=0").log
    assert "optimizer.lr is 0" in log and "and was 0.003" in log
    assert job.column("lr") == [*unbroken.column("lr")[:2], 0, 0, 0, 0]
    assert main(["export", str(unbroken.checkpoint(2)), str(tmp_path / "step_2")]) == 0
    assert_same_weights(job.out / "final", tmp_path / "step_2")
    assert contents(unbroken.out) == before


def test_with_a_path_the_data_and_optimizer_may_change(unbroken, job, tmp_path):
    job = replace(job, data=make_chats(tmp_path / "other.jsonl", rows=20, seed=5))
    log = job.train(f"resume_from_checkpoint={unbroken.checkpoint(2)}", "optimizer._component_=torch.optim.SGD").log
    assert "SGD starts afresh" in log and "dataset gives other tokens" in log
    assert job.column("step") == list(range(1, job.summary()["total_steps"] + 1))
    assert job.column("loss")[2] != unbroken.column("loss")[2]


def test_abandoned_checkpoints_never_outrank_new_ones(finished, unbroken):
    job = finished.plus(
        f"resume_from_checkpoint={finished.checkpoint(2)}",
        "optimizer.lr=1e-2",
        "save_every_n_steps=1",
        "keep_last_n_checkpoints=1",
    )
    job.stop_after(3)
    assert job.saved_steps() == [2, 3]  # the one that the command names stays
    assert not (job.out / "final").exists()
    assert {"step_4", "step_6", "final_step_6", "metrics.jsonl"} <= {p.name for p in job.out.glob("superseded/*")}
    assert "after step 3 of 6" in job.train().log  # the same command does not go back a second time
    assert job.column("step") == [1, 2, 3, 4, 5, 6]
    assert not torch.equal(*(weights(run.out / "final")["model.norm.weight"] for run in (job, unbroken)))
    job.attempt().ended(Finished)


def _fail():
    raise ZeroDivisionError


def test_a_run_begun_from_elsewhere_goes_back_there_until_it_has_saved(unbroken, job):
    with pytest.raises(ZeroDivisionError):
        job.attempt(f"resume_from_checkpoint={unbroken.checkpoint(2)}", faults=[at_step(4, _fail)])
    assert job.summary()["status"] == "failed"
    assert "after step 2 of 6" in job.train().log
    assert_same_weights(job.out / "final", unbroken.out / "final")


def test_a_path_is_refused_when_it_is_wrong(stopped, unbroken, job, tmp_path):
    stopped.attempt(f"resume_from_checkpoint={stopped.checkpoint(9)}").ended(UserError, "does not exist", "step_3")
    stopped.attempt(f"resume_from_checkpoint={stopped.out}").ended(UserError, "is not a checkpoint", "step_3")
    stopped.attempt(f"resume_from_checkpoint={unbroken.checkpoint(2)}").ended(UserError, "holds another run")
    wider = replace(job, model=make_model(tmp_path / "wider", intermediate_size=50, num_hidden_layers=2))
    wider.attempt(f"resume_from_checkpoint={stopped.checkpoint(2)}").ended(UserError, "another model", "mlp")
    assert stopped.saved_steps() == [2, 3]


def test_true_needs_a_checkpoint_and_false_an_unused_folder(job):
    job.attempt("resume_from_checkpoint=true").ended(UserError, "no whole checkpoint")
    job.stop_after(1, "resume_from_checkpoint=false").ended(Exception, "with resume_from_checkpoint=auto")
    job.attempt("resume_from_checkpoint=false").ended(UserError, "already holds a run")
    assert "after step 1" in job.train("resume_from_checkpoint=true", "max_steps=2").log


def _flip_a_bit(folder):
    file = next(folder.glob("*.distcp"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def _edit_the_manifest(folder):
    file = folder / "checkpoint.json"
    file.write_text(file.read_text().replace('"value": 3.0', '"value": 4.0', 1))


@pytest.mark.parametrize(
    "damage",
    [
        _flip_a_bit,
        _edit_the_manifest,
        lambda folder: (folder / ".metadata").write_bytes(b""),
        lambda folder: next(folder.glob("*.distcp")).unlink(),
        lambda folder: (folder / "checkpoint.json").unlink(),
    ],
    ids=["flipped bit", "edited manifest", "truncated index", "missing file", "missing manifest"],
)
def test_a_damaged_checkpoint_is_skipped_for_the_one_before(stopped, unbroken, damage):
    damage(stopped.checkpoint(3))
    log = stopped.train("save_every_n_steps=3").log
    assert "step_3 is damaged" in log and "after step 2 of 6" in log
    assert_same_weights(stopped.out / "final", unbroken.out / "final")
    assert stopped.column("step") == [1, 2, 3, 4, 5, 6]
    assert (stopped.out / "superseded" / "step_3").exists()


def test_pruning_keeps_the_newest_and_whatever_a_user_added(stopped):
    (stopped.checkpoint(2) / "notes.txt").write_text("mine")
    stopped.train("save_every_n_steps=1")
    assert stopped.saved_steps() == [2, 5, 6]


def test_saves_by_the_clock_are_agreed_among_ranks(job):
    job.train("save_every_n_minutes=1e-9", "keep_last_n_checkpoints=null", "max_steps=3", ranks=2)
    assert job.saved_steps() == [1, 2, 3]
