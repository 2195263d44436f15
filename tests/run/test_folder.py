import os
import resource
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.run.harness import assert_same_weights, at_step, contents, edited_recipe
from tuner.core.atomic_files import write_files
from tuner.errors import RunError, UserError
from tuner.run.output.disk_space import available_memory


def _forbid_loading(patch):
    import tuner._public

    patch.setattr(tuner._public, "load_weights", lambda *_: pytest.fail("weights were loaded before the refusal"))


def refused(job, *overrides, faults=(), **how):
    return job.attempt(*overrides, faults=[_forbid_loading, *faults], **how)


def test_a_folder_with_other_content_is_left_alone(job):
    (job.out / "final").mkdir(parents=True)
    (job.out / "run.json").write_text('{"mine": 1}')
    before = contents(job.out)
    refused(job).ended(UserError, "holds other files (final, run.json)")
    assert contents(job.out) == before


def test_the_model_folder_is_never_written_to(job, tmp_path):
    before = contents(job.model)
    (tmp_path / "link").symlink_to(job.model)
    for out in (job.model, job.model / "out", tmp_path / "link" / "out"):
        refused(job.at(out)).ended(UserError, "inside the model's folder")
    assert contents(job.model) == before


def test_a_run_does_not_replace_the_export_that_it_starts_from(finished):
    refused(replace(finished, model=finished.out / "final")).ended(UserError, "holds the model")


def test_a_folder_that_a_live_run_holds_is_refused(job, unbroken):
    def second_launch():
        job.attempt(faults=[_impatient], fork=True).ended(UserError, "another run is using")

    job.train(faults=[at_step(2, second_launch)])
    assert_same_weights(job.out / "final", unbroken.out / "final")


def _impatient(patch):
    patch.setattr("tuner.run.output.folder_lock._LOCK_PATIENCE", 0.1)
    patch.setattr("tuner.run.output.claim._SHARING_PATIENCE", 0.5)


def _own_working_folder(parent, patch):
    folder = parent / os.environ["RANK"]
    folder.mkdir()
    os.chdir(folder)


def test_ranks_must_share_the_folder(job, tmp_path):
    faults = [_impatient, partial(_own_working_folder, tmp_path)]
    refused(job.at("out"), ranks=2, faults=faults).ended(UserError, "rank 1 does not see", "shared file system")


def test_a_run_that_saved_nothing_yields_to_a_corrected_command(job, tmp_path):
    refusal = (
        "        optimizer = tuner",
        "        raise tuner.UserError('planted refusal')\n        optimizer = tuner",
    )
    job.attempt(recipe=edited_recipe(tmp_path / "wrong.py", refusal)).ended(UserError, "planted refusal")
    job.train("optimizer.lr=1e-3", "max_steps=1", "resume_from_checkpoint=false")


def _drop_root(patch):
    import tuner.run.output.claim as output

    lock = output.lock_folder

    def as_nobody(*arguments):
        if os.geteuid() == 0:  # root may write anywhere
            os.seteuid(65534)
        try:
            return lock(*arguments)
        finally:
            os.seteuid(os.getuid())

    patch.setattr(output, "lock_folder", as_nobody)


def test_an_unwritable_folder_is_refused(job, tmp_path):
    (tmp_path / "file").touch()
    refused(job.at(tmp_path / "file" / "out")).ended(UserError, "is a file")
    with tempfile.TemporaryDirectory() as parent:
        Path(parent).chmod(0o555)
        refused(job.at(Path(parent) / "out"), faults=[_drop_root], fork=True).ended(UserError, "Permission denied")


def _limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    ("rank", "step", "settings", "place"),
    [
        (1, 4, ["save_every_n_steps=2"], "step_4"),
        (0, 6, ["save_at_end=false"], "final"),
    ],
    ids=["in a background save", "in the export"],
)
def test_a_full_disk_fails_every_rank_and_leaves_earlier_checkpoints_whole(stopped, rank, step, settings, place):
    before = [contents(stopped.checkpoint(saved)) for saved in (2, 3)]
    full = at_step(step, partial(_limit_files, 30_000), rank)
    outcome = stopped.attempt(*settings, "keep_last_n_checkpoints=1", ranks=2, faults=[full], fork=True)
    outcome.ended(RunError, "could not write", place, "Free some space")
    assert [contents(stopped.checkpoint(saved)) for saved in (2, 3)] == before
    assert stopped.saved_steps() == [2, 3] and not list(stopped.out.rglob("*.partial"))
    assert stopped.summary()["status"] == "failed"
    assert "after step 3" in stopped.train().log


def test_a_full_disk_under_the_metrics_ends_the_run(job):
    def fill():
        (job.out / "logs" / "metrics.jsonl").unlink()
        (job.out / "logs" / "metrics.jsonl").symlink_to("/dev/full")

    job.attempt(faults=[at_step(2, fill)]).ended(RunError, "metrics.jsonl", "No space left")


def test_disk_space_is_checked_against_what_a_run_really_writes(job, unbroken, monkeypatch):
    def size(folder):
        return sum(path.stat().st_size for path in folder.rglob("*"))

    weights = size(job.model)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5 * weights))
    assert size(unbroken.out) > 5 * weights
    refused(job, "save_every_n_steps=2").ended(UserError, "of disk", "keep_last_n_checkpoints=1")
    assert "If it lasts long enough" in job.train("max_steps=4").log  # one checkpoint and the export do fit


def test_the_export_of_each_epoch_counts_against_the_disk(job, monkeypatch):
    weights = (job.model / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5.5 * weights))
    job = job.plus("export_every_epoch=true", "epochs=2", "global_batch_size=12")
    refused(job).ended(UserError, "of disk", "export_every_epoch=false")
    job.train("max_steps=3")  # which ends one epoch
    assert [path.name for path in job.out.glob("epoch_*")] == ["epoch_0"]


@pytest.mark.parametrize(
    ("line", "group", "limit", "used", "cached"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_free_memory_is_within_the_limit_of_any_enclosing_cgroup(tmp_path, line, group, limit, used, cached):
    written = {"proc/self/cgroup": f"7:cpu:/\n{line}\n"}
    for name, most in {"job/step": "max", group: "1000"}.items():
        values = {limit: most, used: "900", "memory.stat": f"anon 600\n{cached} 300"}
        written |= {f"sys/fs/cgroup/{name}/{file}": f"{value}\n" for file, value in values.items()}
    assert available_memory(tmp_path) > 1000
    write_files(tmp_path, {name: text.encode() for name, text in written.items()})
    assert available_memory(tmp_path) == 400


def test_without_memory_to_stage_a_save_training_waits_for_it(job, unbroken, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100_000, total=2**33))
    monkeypatch.setattr("tuner.checkpoint.async_writer.AsyncWriter._stage", lambda *_: pytest.fail("a copy was staged"))
    assert "training will wait for each save" in job.train("save_every_n_steps=2").log
    assert job.saved_steps() == [4, 6]
    assert_same_weights(job.out / "final", unbroken.out / "final")


def test_training_goes_on_during_a_save_which_holds_its_own_step(job, unbroken, monkeypatch, tmp_path):
    import threading

    from tuner.checkpoint import async_writer
    from tuner.cli.main import main

    write_chunks, next_save_is_near = async_writer.write_chunks, threading.Event()

    def slow_disk(*arguments):
        assert next_save_is_near.wait(60)
        return write_chunks(*arguments)

    def release():
        assert job.column("step") == [1, 2, 3] and job.saved_steps() == []
        next_save_is_near.set()

    monkeypatch.setattr(async_writer, "write_chunks", slow_disk)
    job.train("save_every_n_steps=2", "keep_last_n_checkpoints=null", faults=[at_step(4, release)])
    assert job.saved_steps() == [2, 4, 6]
    for name, run in {"slow": job, "quick": unbroken}.items():
        assert main(["export", str(run.checkpoint(2)), str(tmp_path / name)]) == 0
    assert_same_weights(tmp_path / "slow", tmp_path / "quick")
