import pytest

from tests.models import zoo


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    # Three experts leave the last of four ranks none, and so no token either.
    few = ("mixtral", zoo.NATIVE["mixtral"][1] | {"num_local_experts": 3})
    return zoo.folders_of(zoo.NATIVE | {"three-experts": few}, tmp_path_factory)
