from functools import cache

import pytest

from tests.support.tiny import make_model
from tests.transforms.oracles import MODELS


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A folder for each name. Read-only."""
    return cache(lambda name: make_model(tmp_path_factory.mktemp(name), **MODELS[name]))
