"""A run whose machine vanishes again and again: it is killed, and its folder and caches are deleted."""

import os
import random
import re
import shutil
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from tests.run.harness import assert_same_weights, at_step, die
from tests.support.stores import files_at, s3_prefix
from tests.support.tiers import slow
from tuner.core.store import Store
from tuner.errors import Finished, UserError

SAVE_EVERY = 2


def _in_upload(folder, number, delay, patch):
    """Rank 0 dies `delay` seconds into its upload of a folder's `number`th file."""
    upload, seen = Store.upload, []

    def dying(store, file, name):
        seen.extend([name] * name.startswith(f"{folder}/"))
        if len(seen) == number:
            threading.Timer(delay, die).start()
            upload(store, file, name)
            time.sleep(60)
        upload(store, file, name)

    patch.setattr(Store, "upload", dying)


def _in_pruning(step, patch):
    remove = Store.remove

    def dying(store, name):
        remove(store, name)
        if name.startswith(f"checkpoints/step_{step - SAVE_EVERY}/"):
            die()

    patch.setattr(Store, "remove", dying)


def _at_the_pace_of_uploads(patch):
    """A tiny model's steps are so short that most checkpoints would be pruned before their turn."""
    from tuner.run.mirror.upload import Upload
    from tuner.run.run import Run

    update, finish_step, idle = Upload.update, Run.finish_step, threading.Event()

    def updating(upload):
        sent = update(upload)
        if sent:
            idle.set()
        return sent

    def finishing(run, **metrics):
        if os.environ["RANK"] == "0" and run.step % SAVE_EVERY == 0 and run._checkpointer._saved_step > start[0]:
            assert idle.wait(120)
            idle.clear()
        return finish_step(run, **metrics)

    def entering(run, enter=Run.__enter__):
        start.append(run.step)
        return enter(run)

    start = []
    patch.setattr(Upload, "update", updating)
    patch.setattr(Run, "finish_step", finishing)
    patch.setattr(Run, "__enter__", entering)


def _moments(kinds, steps, ranks):
    """(description, fault, the steps that the next launch may resume after), in the order in which they come."""
    rng = random.Random(0)
    kinds = rng.sample(kinds, len(kinds))
    saves = sorted(rng.sample(range(2 * SAVE_EVERY, steps, 2 * SAVE_EVERY), len(kinds)))
    for kind, step in zip(kinds, saves, strict=True):
        if kind == "upload":
            number, delay = rng.randint(1, 10), rng.uniform(0, 0.01)
            fault = partial(_in_upload, f"checkpoints/step_{step}", number, delay)
            yield f"upload of step {step}, file {number}", fault, [step - SAVE_EVERY]
        elif kind == "pruning":
            yield f"pruning after step {step}", partial(_in_pruning, step), [step]
        else:
            yield f"step {step + 1}", at_step(step + 1, die, rank=rng.randrange(ranks)), [step - SAVE_EVERY, step]
    yield "upload of the export", partial(_in_upload, "final", rng.randint(2, 6), 0.002), [steps]


@pytest.mark.parametrize(
    ("store", "kinds", "ranks"),
    [
        ("folder", ["upload"], 1),
        *slow(*((store, ["upload"] * 5 + ["pruning"] * 2 + ["step"] * 2, 2) for store in ("folder", "s3"))),
    ],
)
def test_a_run_killed_at_seeded_moments_ends_bit_identical(store, kinds, ranks, job, tmp_path, monkeypatch):
    url = s3_prefix(monkeypatch) if store == "s3" else f"file://{tmp_path}/mirror"
    steps = 2 * SAVE_EVERY * (len(kinds) + 1)
    job = job.plus("global_batch_size=2", "epochs=4", f"max_steps={steps}", "lr_scheduler.name=cosine", "shuffle=true")
    whole = job.at(tmp_path / "whole")
    whole.train(ranks=ranks)
    job = job.plus(f"sync_to={url}", f"save_every_n_steps={SAVE_EVERY}", "keep_last_n_checkpoints=1")
    monkeypatch.setenv("TUNE_CACHE_DIR", str(job.out.with_name("cache")))
    expected = [0]
    for description, fault, after_it in _moments(kinds, steps, ranks):
        # The other rank may be first to end, on its broken connection.
        with pytest.raises((AssertionError, RuntimeError), match=r"ended with -9|Connection"):
            job.attempt(ranks=ranks, fork=True, faults=[_at_the_pace_of_uploads, partial(_note_start, tmp_path), fault])
        began = int((tmp_path / "start").read_text())
        print(f"began after step {began}, killed in {description}")
        assert began in expected, description
        expected = after_it
        shutil.rmtree(job.out)
        shutil.rmtree(os.environ["TUNE_CACHE_DIR"])
    assert f"after step {steps} of" in job.train(ranks=ranks).log
    assert_same_weights(job.out / "final", whole.out / "final")
    assert job.column("loss") == whole.column("loss")

    stored = files_at(url)
    assert {name for name in stored if re.match("checkpoints|final|superseded", name)} == {
        name for name in files_at(str(job.out)) if re.match("checkpoints|final", name)
    }
    shutil.rmtree(job.out)
    job.attempt().ended(Finished)
    assert_same_weights(job.out / "final", whole.out / "final")


def _note_start(folder: Path, patch):
    from tuner.run.run import Run

    enter = Run.__enter__

    def entering(run):
        if os.environ["RANK"] == "0":
            (folder / "start").write_text(str(run.step))
        return enter(run)

    patch.setattr(Run, "__enter__", entering)


@pytest.mark.slow
def test_s3_refuses_bad_credentials_and_the_second_of_two_creations(job, monkeypatch):
    url = s3_prefix(monkeypatch)
    store = Store(url, "sync_to")
    store.create("once", b"first")
    with pytest.raises(FileExistsError):
        store.create("once", b"second")
    job.attempt(f"sync_to={url}").ended(UserError, "holds other files (once)")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    job.attempt(f"sync_to={url}/run").ended(UserError, "which cannot be read", "credentials")
    assert not job.out.exists()
