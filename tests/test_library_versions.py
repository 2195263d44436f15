"""A release of torch or torchao that drops a private name takes down one feature, with a message."""

import sys

import pytest
import torch

from tests.support.command import ROOT
from tests.support.parity import make_steps, our_training
from tuner.cli.main import main
from tuner.core.libraries import TESTED
from tuner.errors import UserError


def test_the_messages_name_the_pinned_releases():
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    assert all(f"{name}=={release}" in pins for name, release in TESTED.items())


def test_a_plan_says_what_to_do_without_torchs_fake_tensors(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "tuner.rehearsal.plan.torch_internals", raising=False)
    monkeypatch.setitem(sys.modules, "torch.testing._internal.distributed.fake_pg", None)
    assert main(["plan", "--config", "smollm2_135m"]) == 2
    message = capsys.readouterr().err
    assert "tune plan does not work with torch" in message and "tune run --smoke" in message


def test_training_goes_on_without_dynamos_private_names_unless_compiling_was_asked_for(tiny_model, monkeypatch):
    monkeypatch.delattr(torch._dynamo, "maybe_mark_dynamic")
    assert our_training(tiny_model, "compile=auto", make_steps(sizes=(2,))).steps[0].loss > 0
    with pytest.raises(UserError, match=r"(?s)can't compile with torch.*compile=false"):
        our_training(tiny_model, "compile=true", make_steps(sizes=(2,)))
