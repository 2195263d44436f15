"""`sync_to`: what reaches the mirror, and what a launch on an empty disk makes of it."""

import json
import shutil
import threading
from functools import partial

import pytest

from tests.run.harness import assert_same_weights, at_step
from tests.support.command import wait_until
from tests.support.stores import Watched, files_at
from tests.support.tiers import slow
from tuner.config import load_config
from tuner.errors import Finished, RunError, UserError
from tuner.run.mirror import uploader
from tuner.run.mirror.mirror import Mirror

PATIENCE_S = 120  # only so that a hang fails


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture
def job(job, mirror, monkeypatch):
    monkeypatch.setattr(uploader, "_PAUSES_S", (0.01, 0.01))
    return job.plus(f"sync_to=watched://{mirror}", "save_every_n_steps=2")


@pytest.fixture
def mirrored(finished):
    """The unbroken run, with a mirror of its checkpoints at steps 2, 4 and 6."""
    finished.attempt().ended(Finished)
    return finished


def steps_in(mirror):
    return sorted(int(path.name.removeprefix("step_")) for path in mirror.glob("checkpoints/*"))


def newest_index(mirror):
    return max(mirror.glob(".mirror/*"), key=lambda path: int(path.stem.removeprefix("index_")))


def outage(monkeypatch, when):
    def before(operation, path):
        if when(operation, path):
            raise ConnectionError(f"no route to {path}")

    monkeypatch.setattr(Watched, "before", before)


@pytest.mark.parametrize("ranks", [1, *slow(2)])
def test_a_stopped_run_continues_exactly_on_an_empty_disk(ranks, job, mirror, unbroken, tmp_path):
    job = job.plus(f"sync_to=file://{mirror}")
    whole = unbroken
    if ranks > 1:
        (whole := job.at(tmp_path / "whole")).train("sync_to=null", ranks=ranks)
    job.stop_after(3, ranks=ranks)
    assert json.loads((mirror / "summary.json").read_text())["status"] == "stopped"
    shutil.rmtree(job.out)
    assert "after step 3 of 6" in job.train(ranks=ranks).log
    assert_same_weights(job.out / "final", whole.out / "final")
    assert job.column("loss") == whole.column("loss")
    stored = {name: content for name, content in files_at(str(mirror)).items() if not name.startswith(".mirror/")}
    local = files_at(str(job.out))
    local.pop(".lock", None)
    assert stored == local and steps_in(mirror) == [4, 6]


def test_a_finished_run_comes_back_and_its_mirror_is_untouched(mirrored, mirror, unbroken, tmp_path, command):
    before, elsewhere = files_at(str(mirror)), mirrored.at(tmp_path / "elsewhere")
    assert steps_in(mirror) == [2, 4, 6]
    elsewhere.attempt().ended(Finished)
    assert_same_weights(elsewhere.out / "final", unbroken.out / "final")
    assert elsewhere.saved_steps() == [6] and files_at(str(mirror)) == before

    [local], [remote] = (
        json.loads(command("report", place, "--json").out)["runs"] for place in (mirrored.out, f"file://{mirror}")
    )
    assert remote == local | {"name": "mirror", "path": f"file://{mirror}"}
    assert json.loads(command("report", f"file://{tmp_path}", "--json").out)["runs"][1]["name"] == "mirror"
    assert "which holds no run" in command("report", f"file://{mirror}/logs", status=2).err


@pytest.mark.parametrize("damage", ["changed", *slow("missing", "unlisted")])
def test_a_checkpoint_that_is_not_whole_is_never_restored(damage, stopped, mirror, unbroken):
    shard = next(mirror.glob("checkpoints/step_3/*.distcp"))
    if damage == "changed":
        shard.write_bytes(shard.read_bytes()[::-1])
    elif damage == "missing":
        shard.unlink()
    else:  # as after a kill between the last file and the index
        index = json.loads(newest_index(mirror).read_text())
        index["leftovers"] = [
            f"checkpoints/step_3/{name}" for name in index["folders"].pop(shard.parent.parent.name + "/step_3")["files"]
        ]
        newest_index(mirror).write_text(json.dumps(index))
    shutil.rmtree(stopped.out)
    assert "after step 2 of 6" in stopped.train().log
    assert_same_weights(stopped.out / "final", unbroken.out / "final")
    assert steps_in(mirror) == [4, 6]


def test_pruning_spares_what_is_being_uploaded_and_the_last_whole_copy(job, mirror, monkeypatch):
    began, may_go_on, seen = threading.Event(), threading.Event(), {}

    def before(operation, path):
        if operation == "put" and "step_1/" in path:
            began.set()
            assert may_go_on.wait(PATIENCE_S)
        if operation == "remove" and "/checkpoints/" in path:
            whole = [name for name in json.loads(newest_index(mirror).read_text())["folders"] if "step" in name]
            seen[path] = bool(whole) and not any(f"{name}/" in path for name in whole)

    def release():
        seen["kept"] = job.saved_steps() == [1, 4]
        may_go_on.set()

    monkeypatch.setattr(Watched, "before", before)
    faults = [at_step(2, partial(began.wait, PATIENCE_S)), at_step(5, release)]
    log = job.train("save_every_n_steps=1", "keep_last_n_checkpoints=1", "save_in_background=false", faults=faults).log
    assert "failed" not in log and len(seen) > 1 and all(seen.values())
    assert job.saved_steps() == steps_in(mirror) == [6]


def test_an_outage_stops_no_training_and_the_same_command_completes_the_upload(job, mirror, unbroken, monkeypatch):
    job = job.plus(f"sync_to=watched://me:hunter2@{mirror}")

    def before(operation, path):
        if operation == "put":
            raise ConnectionError("the login me:hunter2 timed out")

    with monkeypatch.context() as patch:
        patch.setattr(Watched, "before", before)
        failed = job.attempt().ended(RunError, "the last upload to", "timed out", "Run the same command again")
    assert_same_weights(job.out / "final", unbroken.out / "final")
    assert not (mirror / "final").exists()
    completed = job.attempt().ended(Finished)
    assert_same_weights(mirror / "final", unbroken.out / "final")
    stored = b"".join([*files_at(str(job.out)).values(), *files_at(str(mirror)).values()])
    assert b"hunter2" not in stored and "hunter2" not in f"{failed.ending}{failed.log}{completed.log}"


def test_uploads_go_on_from_where_an_outage_cut_them_off(job, mirror, monkeypatch):
    puts = []

    def is_down(operation, path):
        puts.extend([path] * (operation == "put" and "/final/" in path))
        return operation == "put" and "/final/" in path and len(puts) == 3

    outage(monkeypatch, is_down)
    assert "will be tried again" in job.train().log
    assert files_at(str(mirror / "final")) == files_at(str(job.out / "final"))
    assert len(puts) == len(set(puts)) + 1


def test_a_store_that_refuses_is_found_before_training(job, mirror, monkeypatch, command):
    assert "is valid" in command("validate", *job.overrides()).out and not files_at(str(mirror))
    outage(monkeypatch, lambda operation, path: operation == "create")
    assert "which cannot be written to: no route" in command("validate", *job.overrides(), status=2).err
    job.attempt().ended(UserError, "which cannot be written to")
    assert not job.out.exists()
    job.attempt("sync_to=s4://bucket/run").ended(UserError, "knows no protocol s4", "Did you mean s3?")
    for relative in ("bucket/run", "file://mnt/nas/run"):
        job.attempt(f"sync_to={relative}").ended(UserError, "nor an absolute path")
    job.attempt(f"sync_to={job.out}/copy").ended(UserError, "overlaps output_dir")


def test_a_missing_driver_gets_its_install_command(job, monkeypatch):
    def without_driver(protocol):
        raise ImportError

    monkeypatch.setattr("fsspec.get_filesystem_class", without_driver)
    job.attempt("sync_to=s3://key:se/cret@bucket/run").ended(UserError, "is s3://bucket/run (", "`pip install s3fs`")
    job.attempt("sync_to=gs://bucket/run").ended(UserError, "`pip install gcsfs`")


def test_another_runs_mirror_and_a_users_files_are_left_alone(mirrored, mirror, tmp_path):
    before, other = files_at(str(mirror)), mirrored.at(tmp_path / "other")
    for _ in range(2):  # the first refusal must leave nothing that would pass for the owner
        other.attempt("optimizer.lr=1e-4").ended(UserError, "sync_to is", "differs from this one", "optimizer.lr")
        assert {path.name for path in other.out.iterdir()} <= {".lock"}
    other.attempt("resume_from_checkpoint=false").ended(UserError, "already holds a run")
    other.train("sync_to=null", "max_steps=1")
    other.attempt().ended(UserError, "holds another run than")
    assert files_at(str(mirror)) == before

    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").write_text("miaow")
    mirrored.attempt(f"sync_to={tmp_path}/photos").ended(UserError, "holds other files (cat.jpg)")
    assert files_at(str(tmp_path / "photos")) == {"cat.jpg": b"miaow"}


def test_a_restored_copy_is_kept_once_it_may_be_the_only_one(mirrored, mirror, tmp_path):
    elsewhere = mirrored.at(tmp_path / "elsewhere")
    assert Mirror(load_config(None, elsewhere.overrides())).restore()
    shutil.rmtree(mirror)
    elsewhere.attempt("optimizer.lr=1e-4").ended(UserError, "Set a new output_dir")
    assert_same_weights(elsewhere.out / "final", mirrored.out / "final")


def test_of_two_launches_at_once_one_gets_the_mirror(finished, tmp_path):
    shutil.copytree(finished.out, tmp_path / "twin")
    first, second = (Mirror(load_config(None, each.overrides())) for each in (finished, finished.at(tmp_path / "twin")))
    earlier = first.claim()
    with pytest.raises(UserError, match="another launch is writing now"):
        second.claim()
    Mirror(load_config(None, finished.overrides())).claim()
    earlier.start()
    with pytest.raises(RunError, match="another launch took over"):
        earlier.finish(PATIENCE_S)
    assert [path.name for path in (tmp_path / "mirror").iterdir()] == [".mirror"]


@pytest.mark.parametrize("name", ["../escaped", *slow("/tmp/escaped", "logs/../../escaped")])
def test_a_restored_file_cannot_land_outside_the_folder(name, mirrored, mirror, tmp_path):
    index = json.loads(newest_index(mirror).read_text())
    index["folders"]["final"]["files"][f"../{name}" if name[0] == "." else name] = {"bytes": 1, "xxh3_128": ""}
    newest_index(mirror).write_text(json.dumps(index))
    mirrored.at(tmp_path / "new" / "out").attempt().ended(UserError, "lists files outside it")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_changed_run_continues_its_own_line_and_keeps_the_old_one(mirrored, mirror, unbroken, tmp_path):
    (mirror / "notes.txt").write_text("mine")
    changed = mirrored.plus("optimizer.lr=1e-4", f"resume_from_checkpoint={mirrored.checkpoint(2)}")
    shutil.rmtree(changed.out)
    changed.stop_after(3)
    shutil.rmtree(changed.out)
    assert "after step 3 of 6" in changed.train().log
    expected = changed.at(tmp_path / "expected")
    expected.train("sync_to=null", f"resume_from_checkpoint={unbroken.checkpoint(2)}")
    assert_same_weights(mirror / "final", expected.out / "final")
    assert_same_weights(next(mirror.glob("superseded/*/final")), unbroken.out / "final")
    assert steps_in(mirror) == [2, 4, 6] and (mirror / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_going_back_to_an_abandoned_line_leaves_no_checkpoint_of_the_other(mirrored, mirror, unbroken, tmp_path):
    mirrored.train("optimizer.lr=1e-4", f"resume_from_checkpoint={mirrored.checkpoint(2)}")
    kept = shutil.copytree(mirrored.out / "superseded" / "step_4", tmp_path / "kept")
    back = mirrored.plus(f"resume_from_checkpoint={mirrored.out}/superseded/step_4")
    with pytest.raises(ZeroDivisionError):  # before it has a checkpoint of its own
        back.attempt(faults=[at_step(5, lambda: 1 / 0)])
    assert steps_in(mirror) == []
    shutil.rmtree(back.out)
    back.train(f"resume_from_checkpoint={kept}")
    assert_same_weights(mirror / "final", unbroken.out / "final")


@pytest.mark.slow
def test_a_folder_that_the_mirror_has_left_behind_catches_up(stopped, mirror, unbroken, tmp_path):
    stopped.at(tmp_path / "elsewhere").stop_after(5)
    assert "after step 5 of 6" in stopped.train().log
    assert_same_weights(mirror / "final", unbroken.out / "final")


@pytest.mark.slow
def test_a_run_may_move_to_another_mirror_and_grow_longer(mirrored, mirror, tmp_path, monkeypatch):
    def before(operation, path):  # so that final/ is replaced in the middle of an update
        if operation == "put" and "step_8/" in path:
            wait_until(lambda: (mirrored.out / "superseded" / "final_step_6").exists() and mirrored.summary()["export"])

    monkeypatch.setattr(Watched, "before", before)
    (mirror / "epoch_1").mkdir()
    (mirror / "epoch_1" / "README.md").write_text("mine")
    mirrored.train("epochs=2", "export_every_epoch=true")
    assert_same_weights(mirror / "final", mirrored.out / "final")
    assert next(mirror.glob("superseded/*/epoch_1/README.md")).read_text() == "mine"
    assert len(list(mirror.glob("superseded/*/final"))) == 1
    mirrored.train("epochs=3", f"sync_to={tmp_path}/second")
    assert_same_weights(tmp_path / "second" / "final", mirrored.out / "final")


@pytest.mark.slow
def test_the_best_weights_and_epoch_exports_survive(job, held_out, tmp_path):
    job = job.plus(f"dataset_val.path={held_out}", "run_val_every_n_steps=1", "optimizer.lr=0.1", "epochs=2")
    job = job.plus("export_every_epoch=true")
    (whole := job.at(tmp_path / "whole")).train("sync_to=null")
    assert whole.summary()["scores"]["best_step"] < 12
    job.stop_after(whole.summary()["scores"]["best_step"] + 1 if whole.summary()["scores"]["best_step"] > 6 else 11)
    shutil.rmtree(job.out)
    job.train()
    for name in ("best", "final", "epoch_0"):
        assert_same_weights(job.out / name, whole.out / name)


@pytest.mark.slow
def test_dpo_continues_exactly_without_its_cache(job, tmp_path, monkeypatch):
    pairs = tmp_path / "pairs.jsonl"
    rows = [{"prompt": f"Count to {n}.", "chosen": f"1 to {n}", "rejected": "no " * (n + 1)} for n in range(24)]
    pairs.write_text("\n".join(map(json.dumps, rows)))
    job = job.plus(f"dataset.path={pairs}", "dpo.beta=0.1")
    (whole := job.at(tmp_path / "whole")).train("sync_to=null")
    job.stop_after(3)
    shutil.rmtree(job.out)
    monkeypatch.setenv("TUNE_CACHE_DIR", str(tmp_path / "empty"))
    assert "Reference: scoring" in job.train().log
    assert_same_weights(job.out / "final", whole.out / "final")


def test_rows_of_the_python_api_are_restored_before_they_are_read(job, mirror, unbroken, command):
    rows = job.out / "rows" / "dataset-0123.jsonl"
    rows.parent.mkdir(parents=True)
    shutil.copy(job.data, rows)
    job.plus(f"dataset.path={rows}").stop_after(3)
    shutil.rmtree(job.out)
    command("run", "--config", mirror / "config.yaml")
    assert_same_weights(job.out / "final", unbroken.out / "final")


@pytest.mark.parametrize("rehearsal", ["run --smoke", *slow("plan", "verify --nproc_per_node 2")])
def test_rehearsals_upload_nothing(rehearsal, job, mirror, command):
    command(*rehearsal.split(), *job.overrides())
    assert not files_at(str(mirror)) and not job.out.exists()
