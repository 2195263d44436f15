"""A config cannot be changed, and each section knows where its keys were set."""

import dataclasses
import pickle

import pytest

from tuner.config import load_config
from tuner.config.changes import replaced
from tuner.config.keys import all_keys, section_in
from tuner.config.schema import Config
from tuner.config.schema.settings import Settings
from tuner.errors import UserError

TEXT = """\
model: {path: m}
teacher: {path: t}
dataset:
  - {path: a}
  - {path: b, weight: 2}
optimizer: {eps: 1e-6}
"""


@pytest.fixture
def cfg(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.yaml").write_text(TEXT)
    return pickle.loads(pickle.dumps(load_config("my.yaml", ["lora.rank=4"])))


def test_every_section_is_frozen():
    for kind in {Config, *(section_in(key.type) for key in all_keys().values())} - {None}:
        assert issubclass(kind, Settings) and kind.__dataclass_params__.frozen, kind


def test_an_assignment_says_what_to_do_instead(cfg):
    with pytest.raises(UserError, match=r'frozen.\nDerive .*tuner.load_config\(cfg, "optimizer.lr=VALUE"\)'):
        cfg.optimizer.lr = 1.0
    with pytest.raises(dataclasses.FrozenInstanceError, match="epochs cannot be assigned"):
        cfg.epochs = 2
    with pytest.raises(UserError, match=r"custom\.gain cannot be assigned"):
        cfg.custom.gain = 2
    assert (cfg.optimizer.lr, cfg.epochs) == (2e-4, 1)


def test_a_section_describes_its_own_keys(cfg):
    assert cfg.teacher.describe("path") == "teacher.path is t (my.yaml, line 2)"
    assert cfg.dataset[1].describe("weight") == "dataset.1.weight is 2.0 (my.yaml, line 5)"
    assert cfg.optimizer.describe("eps") == "optimizer.eps is 1e-06 (my.yaml, line 6)"
    assert cfg.lora.describe("rank") == "lora.rank is 4 (command-line override)"
    assert cfg.lr_scheduler.describe("name") == "lr_scheduler.name is cosine (the default)"


def test_a_changed_copy_leaves_the_config_alone(cfg):
    changed = replaced(cfg, {"lora.rank": 8}, "a test")
    assert changed.describe("lora.rank") == changed.lora.describe("rank") == "lora.rank is 8 (a test)"
    assert cfg.describe("lora.rank") == cfg.lora.describe("rank") == "lora.rank is 4 (command-line override)"
