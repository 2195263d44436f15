"""What a recipe does in its loop in place of callbacks, and a run whose steps come from a source of its own."""

import json
import re
from pathlib import Path

import pytest

from tests.run.harness import assert_same_weights, edited_recipe, transformers_loss
from tuner.cli.main import main
from tuner.errors import Finished
from tuner.run.step_source import StepSource

RULE = """metrics = run.finish_step(loss=loss, grad_norm=grad_norm)
                if "val_loss" in metrics and tuner.rank() == tuner.world_size() - 1:
                    run.stop_early("good enough")
                note(run, cfg)
                #"""
NOTE = """import tuner

def note(run, cfg):
    for path in run.new_checkpoints():
        with open(cfg.custom.notes, "a") as notes:
            print(tuner.rank(), path.name, (path / "logs" / "metrics.jsonl").exists(), file=notes)
"""


@pytest.fixture
def ruled(job, held_out, tmp_path):
    recipe = edited_recipe(
        tmp_path / "mine.py",
        ("import tuner\n", NOTE),
        ("run.finish_step(loss=loss, grad_norm=grad_norm)", RULE),
        ("run.export()", "run.export()\n            note(run, cfg)"),
    )
    settings = [f"dataset_val.path={held_out}", "run_val_every_n_steps=3", f"custom.notes={tmp_path / 'notes'}"]
    return job.plus(*settings, "save_every_n_steps=2"), recipe


def test_one_rank_stops_all_on_a_rule_and_each_whole_checkpoint_is_reported_once(ruled, held_out, tmp_path):
    job, recipe = ruled
    assert "Stopping early, at step 3: good enough" in job.train(recipe=recipe, ranks=2).log
    assert job.column("step") == [1, 2, 3] and job.summary()["status"] == "finished"
    assert job.column("val_loss")[-1] == pytest.approx(transformers_loss(job.out / "final", held_out), rel=1e-5)
    assert (tmp_path / "notes").read_text() == "0 step_2 True\n0 step_3 True\n"
    job.attempt(recipe=recipe).ended(Finished)


def test_such_a_recipe_can_be_planned(ruled, capsys):
    job, recipe = ruled
    assert main(["plan", "--json", "--no-search", str(recipe), *job.overrides("tokenizer.max_seq_len=32")]) == 0
    assert json.loads(capsys.readouterr().out)["peak_gib"] > 0 and not job.out.exists()


def test_a_run_asks_its_source_for_nothing_outside_the_protocol(job, unbroken, held_out, tmp_path):
    members = [name for name in (*vars(StepSource), *StepSource.__annotations__) if not name.startswith("_")]
    narrow = f"""import tuner

class Narrow:
    def __init__(self, sampler):
        self.whole = sampler

    def __getattr__(self, name):
        if name not in {members}:
            raise AttributeError(name)
        return getattr(self.whole, name)
"""
    edits = ("import tuner\n", narrow), ("engine, sampler, output)", "engine, Narrow(sampler), output)")
    job, recipe = job.plus(f"dataset_val.path={held_out}"), edited_recipe(tmp_path / "mine.py", *edits)
    job.stop_after(2, recipe=recipe)
    job.train(recipe=recipe)
    assert_same_weights(job.out / "final", unbroken.out / "final")


def test_the_product_mocks_nothing():
    files = (Path(__file__).parents[2] / "tuner").rglob("*.py")
    assert not [file for file in files if re.search(r"^\s*(from|import) (unittest|mock)", file.read_text(), re.M)]
