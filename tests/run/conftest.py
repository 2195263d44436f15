import shutil

import pytest

from tests.run.harness import Job
from tests.support.threads import one_thread  # noqa: F401 (a fixture)
from tests.support.tiny import make_chats, make_model


@pytest.fixture(scope="session")
def dropout_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("dropout_model"), attention_dropout=0.1, num_hidden_layers=2)


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    """Seven rows, which no number of ranks here divides."""
    return make_chats(tmp_path_factory.mktemp("held_out") / "held_out.jsonl", rows=7, seed=1)


@pytest.fixture
def job(dropout_model, chats, tmp_path):
    return Job(dropout_model, chats, tmp_path / "out")


@pytest.fixture(scope="session")
def unbroken(dropout_model, chats, tmp_path_factory):
    """A finished run of `job`, with a checkpoint at steps 2, 4 and 6. Read-only."""
    run = Job(dropout_model, chats, tmp_path_factory.mktemp("unbroken") / "out")
    run.train("save_every_n_steps=2", "keep_last_n_checkpoints=null")
    return run


@pytest.fixture
def finished(unbroken, job):
    """A copy of the unbroken run, to change."""
    shutil.copytree(unbroken.out, job.out)
    return job


@pytest.fixture
def stopped(job):
    """Stopped after step 3, with checkpoints at steps 2 and 3."""
    job.stop_after(3, "save_every_n_steps=2")
    return job
