"""One run, killed again and again."""

import os
import random
import sys
from functools import partial

import pytest

from tests.run.harness import assert_same_weights, at_step, die
from tests.support.tiers import slow
from tuner.errors import Finished

STEPS, SAVE_EVERY = 24, 2


def _in_file_operation(place, number, patch):
    """Rank 0 dies just before its `number`th operation on a path that has `place` in it."""
    seen = []

    def audit(event, arguments):
        if event in ("open", "os.rename", "os.mkdir", "shutil.rmtree") and place in str(arguments[0]):
            seen.append(event)
            if len(seen) == number:
                die()

    if os.environ["RANK"] == "0":
        sys.addaudithook(audit)


def _moments(in_saves, in_steps, in_export):
    """(description, fault), in the order in which the run comes to them."""
    rng = random.Random(0)
    saves = rng.sample(range(SAVE_EVERY, STEPS + 1, SAVE_EVERY), in_saves)
    steps = rng.sample(range(1, STEPS, SAVE_EVERY), in_steps)
    for step in sorted(saves + steps):
        if step in saves:
            number = rng.randint(2, 30)  # from the first data file, through the checksums, to the last sync
            yield f"save {step}, operation {number}", partial(_in_file_operation, f".step_{step}.partial", number)
        else:
            yield f"step {step}", at_step(step, die, rank=rng.randrange(2))
    for number in sorted(rng.sample(range(3, 24), in_export)):
        yield f"export, operation {number}", partial(_in_file_operation, ".final.partial", number)
    # The second summary of a launch is its last: final/ is in place, and the run is not yet marked finished.
    yield "before the summary", partial(_in_file_operation, ".summary.json.partial", 5)


@pytest.mark.parametrize(("in_saves", "in_steps", "in_export"), [(1, 1, 1), *slow((3, 1, 1), (9, 7, 3))])
def test_a_run_killed_at_seeded_moments_ends_bit_identical(in_saves, in_steps, in_export, job, tmp_path):
    job = job.plus(
        "global_batch_size=2",
        "epochs=2",
        f"save_every_n_steps={SAVE_EVERY}",
        "lr_scheduler.name=cosine",
        "shuffle=true",
    ).plus("export_shard_gib=0.00003")
    whole = job.at(tmp_path / "whole")
    whole.train(ranks=2)
    for description, fault in _moments(in_saves, in_steps, in_export):
        newest, trace = max(job.saved_steps(), default=0), tmp_path / "steps"
        trace.write_text("")
        # The other rank may be first to end, on its broken connection.
        with pytest.raises((AssertionError, RuntimeError), match=r"ended with -9|Connection"):
            job.attempt(ranks=2, faults=[partial(_trace_steps, trace), fault])
        begun = trace.read_text().split()
        assert begun[:1] == ([str(newest + 1)] if newest < STEPS else []), description
        assert (job.out / "final").exists() == (description == "before the summary"), description
        print(f"{description}: began after step {newest}")
    job.train(ranks=2)
    assert_same_weights(job.out / "final", whole.out / "final")
    assert job.column("step") == list(range(1, STEPS + 1))
    assert job.column("loss") == whole.column("loss")
    assert not list(job.out.rglob("*.partial")) and not (job.out / "superseded").exists()
    job.attempt().ended(Finished)


def _trace_steps(trace, patch):
    from tuner.training.engine import Engine

    begin_step = Engine.begin_step

    def begin(engine, step, total_steps):
        with trace.open("a") as file:
            print(step, file=file)
        begin_step(engine, step, total_steps)

    patch.setattr(Engine, "begin_step", begin)
