"""A fixture for the folders whose tests train in pytest's own process."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """As in forked ranks. On a tiny model, further threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
