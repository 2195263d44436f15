"""The settings that `tune` makes for a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support.command import ROOT
from tuner.cli.main import main
from tuner.launch.start_up import use_expandable_segments

AT_EXIT = """
import os, sys
from tuner.launch import start_up

class Binding:
    def __del__(self, write=os.write):
        write(1, b"freed")

start_up.hold_garbage_collection()
binding = Binding()
binding.itself = binding
sys.modules[sys.argv[1]] = sys
start_up.end_start_up()
del binding
"""
ALLOCATOR_AFTER_A_COMMAND = """
import os, sys
from tuner.cli.main import main

assert "torch" not in sys.modules
sys.argv = ["tune", "ls"]
main()
print(os.environ["PYTORCH_ALLOC_CONF"])
"""


def python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], cwd=ROOT, capture_output=True, check=True, text=True)


@pytest.fixture
def no_allocator_settings(monkeypatch):
    for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(variable, raising=False)


def test_the_command_asks_for_expandable_segments_and_a_call_does_not(no_allocator_settings):
    assert python(ALLOCATOR_AFTER_A_COMMAND).stdout.endswith("\nexpandable_segments:True\n")
    assert main(["ls"]) == 0 and "PYTORCH_ALLOC_CONF" not in os.environ


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_users_allocator_settings_stay(no_allocator_settings, monkeypatch, variable):
    monkeypatch.setenv(variable, "backend:cudaMallocAsync")
    before = dict(os.environ)
    use_expandable_segments()
    assert os.environ == before


@pytest.mark.parametrize(("module", "printed"), [("triton", "freed"), ("other", "")])
def test_frozen_objects_are_freed_at_exit_where_triton_would_report_them(module, printed):
    assert python(AT_EXIT, module).stdout == printed
