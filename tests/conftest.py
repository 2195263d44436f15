import gc
import os
import signal
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests.support.hub import hub, sharded  # noqa: F401 (fixtures)
from tests.support.ranks import close_shared_ranks
from tests.support.tiers import MARKERS, TIERS, tier_of
from tests.support.tiny import make_chats, make_model
from tuner.cli.main import main

# Tiny models gain nothing from threads, and idle ones spin on cores that other tests' ranks need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],  # a busy machine is no fault
    max_examples=40,
    database=None,
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.option.loadscopereorder = False  # xdist would hand out the files with few and long tests last
    # nohup and a shell's `&` ignore these signals, and `tune` would inherit that. A handler is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    weights = Counter()
    for item in items:
        item.add_marker(tier := tier_of(item))
        weights[item.path] = max(weights[item.path], TIERS.index(tier))
    if hasattr(config, "workerinput"):  # the files that start processes go first, so that the workers end together
        items.sort(key=lambda item: -weights[item.path])


def pytest_sessionfinish():
    close_shared_ranks()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import lasts, and each search of it for garbage would take half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_lasts():
    """As after collection, for the libraries that a file's tests import later."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["TUNE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _forget_users_modules(tmp_path_factory):
    """A module that a test wrote, imported or not, would stand in for the next test's module of the same name."""
    known, scratch = set(sys.modules), str(tmp_path_factory.getbasetemp())
    yield
    sys.path[:] = [folder for folder in sys.path if not folder.startswith(scratch)]
    for name in sys.modules.keys() - known:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(scratch):
            del sys.modules[name]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Tied, with heads, MLP width and vocabulary that neither 2 nor 3 divides. Read-only."""
    return make_model(tmp_path_factory.mktemp("tiny_model"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """24 conversations. Read-only."""
    return make_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`tune` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))

    def command(*arguments, status=0):
        capsys.readouterr()
        actual = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual == status, err
        return SimpleNamespace(out=out, err=err)

    return command
