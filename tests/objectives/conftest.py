import pytest

from tests.objectives.helpers import ROWS, make_adapter, make_pairs
from tests.support.threads import one_thread  # noqa: F401 (a fixture)
from tests.support.tiny import make_chats, make_model


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Rows to train and validate on. Read-only."""
    folder = tmp_path_factory.mktemp("rows")
    for name, rows, seed in [("train", ROWS, 0), ("val", 3, 1)]:
        make_pairs(folder / f"pairs_{name}.jsonl", rows, seed)
        make_chats(folder / f"chats_{name}.jsonl", rows, seed)
    return folder


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    """Tied, with 263 embeddings for 259 tokens."""
    return make_model(tmp_path_factory.mktemp("student"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Unlike the student in every size, untied, and with more embeddings."""
    sizes = {"vocab_size": 271, "hidden_size": 42, "num_attention_heads": 6, "num_key_value_heads": 3}
    return make_model(tmp_path_factory.mktemp("teacher"), seed=1, tie_word_embeddings=False, **sizes)


@pytest.fixture(scope="session")
def adapter(student, tmp_path_factory):
    return make_adapter(student, tmp_path_factory.mktemp("adapter"))
