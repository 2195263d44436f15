"""What users' copied recipes may rely on. A line of public_names.txt may gain optional parameters, and never go."""

import inspect
import re
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import tuner

# Recipes are handed these, and never make one.
HANDED = {"Batch", "Config", "Generator", "Head", "Layout", "Mesh", "Result"}


def described(name):
    """Without annotations, which may be reworded, and whose text depends on the versions of Python and torch."""
    owner, _, member = name.partition(".")
    value = inspect.getattr_static(getattr(tuner, owner), member) if member else getattr(tuner, owner)
    if name in {*HANDED, "Objective", "RunError", "UserError"} or isinstance(value, property | cached_property):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def test_the_public_names_and_their_signatures_are_as_released():
    lines = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    names = [line.partition("(")[0] for line in lines]
    assert sorted(name for name in names if "." not in name) == sorted(tuner.__dir__()) == sorted(tuner.__all__)
    assert [described(name) for name in names] == lines


def test_every_public_name_has_a_docstring_and_an_entry_in_the_api_reference():
    page = (Path(__file__).parents[1] / "docs/reference/api.md").read_text()
    entries = set()
    for name, members in re.findall(r"^::: tuner\.(\w+)(?:\n +options: {members: \[(.*)\])?", page, re.M):
        entries |= {name, *(f"{name}.{member}" for member in re.findall(r"\w+", members))}
    lines = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    names = [line.partition("(")[0] for line in lines]
    assert [name for name in names if name not in entries] == []
    assert [name for name in names if not attrgetter(name)(tuner).__doc__] == []
