import logging
from pathlib import Path

import pytest

from tests.data.helpers import make_tokenizer
from tests.support.tiers import missing


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Only a tokenizer, with a ChatML template: the data layer reads nothing else. Read-only."""
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def smollm2():
    """The folder of SmolLM2-135M-Instruct's tokenizer."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        names = ("tokenizer.json", "tokenizer_config.json")
        paths = [try_to_load_from_cache(repository, name) or hf_hub_download(repository, name) for name in names]
    except OSError as error:
        missing(f"{repository} cannot be fetched: {error}")
    return Path(paths[0]).parent


@pytest.fixture
def said(caplog):
    """What was logged, as `said.text`."""
    caplog.set_level(logging.INFO, "tuner")
    return caplog
