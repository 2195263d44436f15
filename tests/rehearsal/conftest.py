import json

import pytest

from tests.support.tiny import make_model
from tuner.cli.main import main


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    """Deep enough that a plan extrapolates, even for a pipeline's stages. Read-only."""
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("deep_model")
    return make_model(folder, **shape, head_dim=16, vocab_size=1024, num_hidden_layers=16, max_position_embeddings=8192)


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
