"""Rows with pictures against transformers, a row at a time: each family, each layout, and each part that trains."""

from functools import cache
from itertools import product

import pytest

from tests.models import vision_zoo
from tests.models.vision_zoo import MODELS, WITH_TOWER, steps_for, store_of
from tests.support.parity import assert_close, assert_same_training, our_training_on
from tests.support.tiers import slow

QUICK = [
    ("idefics3", "one", "none"),
    ("qwen3.5", "one", "projector"),
    ("gemma3", "one", "all"),
    ("qwen3-vl", "tp2 pp2", "all"),
    ("gemma4", "cp2 fsdp2", "all"),
]
EVERY = [
    *product(MODELS, ["one"], ["none", "projector", "all"]),
    *product(MODELS, ["tp2 pp2", "cp2 fsdp2"], ["all"]),
    *product(["qwen3-vl", "gemma4"], ["tp2 sp cp2 ac", "ddp2 pp2 interleaved", "fsdp2 pp2 gpipe"], ["all"]),
    *product(["idefics3", "gemma4"], ["fsdp2 offload", "tp2 sp fsdp2"], ["none", "projector"]),
    ("qwen3.5-moe", "fsdp2 ep2", "all"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_zoo.folders_of(tmp_path_factory)


@pytest.fixture(scope="module")
def oracle(folder):
    return cache(lambda family, train: vision_zoo.their_training(folder(family), train))


def without_key_biases(training):
    """A softmax ignores what is added to all its scores, so a tower's key bias gets only rounding for a gradient."""
    for tensors in (step.gradients for step in training.steps):
        for name in [name for name in tensors if vision_zoo.is_vision(name) and name.endswith("k_proj.bias")]:
            del tensors[name]
    return training


def train(folder, layout, settings):
    return without_key_biases(our_training_on(layout, folder, steps_for(store_of(folder)), settings, WITH_TOWER))


@pytest.mark.parametrize(("family", "layout", "part"), [*QUICK, *slow(*(case for case in EVERY if case not in QUICK))])
def test_loss_gradients_and_weights_are_transformers(family, layout, part, folder, oracle):
    ours = train(folder(family), layout, f"vision.train={part}")
    assert_same_training(ours, without_key_biases(oracle(family, part)))
    assert any(map(vision_zoo.is_vision, ours.steps[0].gradients)) == (part != "none")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["one", "fsdp2"])
@pytest.mark.parametrize(("family", "part"), [("idefics3", "all"), ("qwen3-vl", "projector"), ("gemma3", "none")])
def test_mixed_precision(family, part, layout, folder, oracle):
    ours = train(folder(family), layout, f"vision.train={part} dtype=mixed")
    assert_close(ours, without_key_biases(oracle(family, part)), similarity=0.98)
