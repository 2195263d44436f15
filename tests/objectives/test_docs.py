"""The losses that the docs show, in copies of the recipes."""

import re

import pytest

from tests.objectives.helpers import job_of
from tests.support.command import ROOT
from tuner.config import bundled


def copy_with_loss(recipe, page, folder):
    [(code, ours, theirs)] = re.findall(r"```python\n(class (\w+)\((.+?)\):.*?)```", (ROOT / page).read_text(), re.S)
    source = bundled.recipes()[recipe].read_text()
    assert source.count(f"{theirs}(") == 1
    (folder / "mine.py").write_text(f"{source.replace(f'{theirs}(', f'{ours}(')}\n\n{code}")
    return folder / "mine.py"


def test_the_hinge_loss_starts_at_one_and_falls(student, files, tmp_path):
    job = job_of(student, files / "pairs_val.jsonl", tmp_path / "run", "epochs=2")
    job.train(recipe=copy_with_loss("dpo", "docs/dpo.md", tmp_path))
    first, second = job.column("loss")
    assert first == pytest.approx(1) and second < 0.9


def test_the_reverse_divergence_falls_and_is_the_same_on_packs(student, teacher, files, tmp_path):
    job = job_of(student, files / "chats_val.jsonl", tmp_path / "run", "epochs=2", f"teacher.path={teacher}")
    packed, recipe = job.at(tmp_path / "packed"), copy_with_loss("distill", "docs/distillation.md", tmp_path)
    job.train(recipe=recipe)
    packed.train("dataset.packed=true", recipe=recipe)
    first, second = job.column("loss")
    assert 0 < second < first < 1  # the cross-entropy is above 5
    assert packed.column("loss") == pytest.approx([first, second], rel=1e-5)
