import shutil

import pytest
import torch

from tests.run.harness import Job
from tests.support.tiny import make_chats, make_model


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    """As in forked ranks. On a tiny model, further threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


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
