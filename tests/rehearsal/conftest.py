import json

import pytest

from tests.support.command import ROOT
from tests.support.tiny import make_model
from tuner.cli.main import main

_SUBCLASSES = """
class MySampler(tuner.Sampler):
    def __init__(self, first, *args, **kwargs):
        self.first = first
        super().__init__(*args, **kwargs)

    def rows_of(self, step):
        return [self.first % len(self.data.splits["train"]), 0]


class MyRun(tuner.Run):
    def __init__(self, name, *args):
        super().__init__(*args)
        self.name = name

    def finish_step(self, **metrics):
        print(self.name, "step", self.step)
        return super().finish_step(**metrics)
"""


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    """Deep enough that a plan extrapolates, even for a pipeline's stages. Read-only."""
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("deep_model")
    return make_model(folder, **shape, head_dim=16, vocab_size=1024, num_hidden_layers=16, max_position_embeddings=8192)


@pytest.fixture
def subclassing_recipe(tmp_path):
    """A copied recipe with its own `Run` and `Sampler`, which each take a further argument."""
    recipe = (ROOT / "recipes" / "full_finetune_distributed.py").read_text()
    recipe = recipe.replace("tuner.Run(", "MyRun('mine', ").replace("tuner.Sampler(", "MySampler(7, ")
    (tmp_path / "subclassing.py").write_text(recipe + _SUBCLASSES)
    return tmp_path / "subclassing.py"


@pytest.fixture
def plan(capsys, monkeypatch, tmp_path):
    """`tune plan --json`, with no hub and no cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def run(*arguments):
        capsys.readouterr()
        status = main(["plan", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return run
