"""The tier of each test, and the `slow` marker. CONTRIBUTING.md says how to select by them."""

import os
from functools import cache
from inspect import isfunction, unwrap
from types import CodeType

import pytest

MARKERS = {
    "unit": "runs in pytest's own process",
    "ranks": "runs on forked processes in a gloo group",
    "e2e": "starts a program, such as `tune`, as a user does",
    "slow": "repeats a check on more cases or at full size; runs only with --slow, as in `make test-all`",
}
TIERS = ("unit", "ranks", "e2e")
# A test that uses one of these names or keywords is of that tier. The first match counts.
_SIGNS = {
    "e2e": {"subprocess", "nproc_per_node="},
    "ranks": {"start_fork_server", "run_ranks", "on_shared_ranks", "ranks=", "fork="},
}


def slow(*cases):
    """Parameters that only `make test-all` runs. A tuple gives one value for each of the test's arguments."""
    return [pytest.param(*(case if type(case) is tuple else [case]), marks=pytest.mark.slow) for case in cases]


def quick_of(cases, quick):
    """All of `cases`, of which `make test` runs only those in `quick`."""
    cases, quick = list(cases), list(quick)
    assert all(case in cases for case in quick)
    return quick + slow(*(case for case in cases if case not in quick))


def missing(reason):
    """Skip for want of something that CI has. There a skip would hide a lost check, so the test fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def tier_of(item):
    """The tier that a test is marked with, or else the one that its code, fixtures and helpers call for."""
    for tier in TIERS:
        if item.get_closest_marker(tier):
            return tier
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    names = set().union(*map(_names_used, [item.function, *fixtures]))
    return next((tier for tier, signs in _SIGNS.items() if names & signs), "unit")


@cache
def _names_used(function):
    """By a function of the tests, and by those that it calls by name."""
    names, seen, pending = set(), set(), [function]
    while pending:
        function = pending.pop()
        function = unwrap(getattr(getattr(function, "hypothesis", None), "inner_test", function))
        if function not in seen and isfunction(function) and function.__module__.startswith("tests."):
            seen.add(function)
            names |= (own := _names_in(function.__code__))
            pending += filter(isfunction, map(function.__globals__.get, own))
    return names


def _names_in(code):
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, tuple):  # as the keywords of a call are
            names |= {f"{word}=" for word in constant if isinstance(word, str)}
    return names
