from functools import cache

import pytest

from tests.support.tiny import make_chats, make_model
from tests.transforms.oracles import MODELS


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for each name. Read-only."""
    return cache(lambda name: make_model(tmp_path_factory.mktemp(name), **MODELS[name]))


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    return make_chats(tmp_path_factory.mktemp("held_out") / "held_out.jsonl", seed=1)
