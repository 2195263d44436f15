"""Every layout against a plain transformers loop: three steps of losses, norms and gradients, then the weights."""

from functools import cache
from itertools import cycle, product

import pytest

from tests.support.parity import assert_same_training, make_steps, our_training_on, plain_training
from tests.support.tiers import quick_of
from tests.support.tiny import EVEN, UNEVEN, make_model

MODELS = {
    "tied-uneven": {**UNEVEN, "tie_word_embeddings": True},
    "untied-uneven": {**UNEVEN, "tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
    "tied-even": {**EVEN, "tie_word_embeddings": True},
    "untied-even": {**EVEN, "tie_word_embeddings": False},
}
UNEVEN_MODELS = ["tied-uneven", "untied-uneven"]
ON_EVERY_MODEL = ["one", "fsdp2", "tp2", "tp3", "tp2 fsdp2"]
ON_UNEVEN_MODELS = [
    *("ac", "offload", "ddp2", "fsdp2 zero2 ac", "tp2 sp", "cp2", "pp2", "pp2 gpipe", "pp2 interleaved"),
    *("ddp2 fsdp2", "fsdp2 cp2", "tp2 sp pp2 interleaved ac", "pp2 fsdp2 zero2 gpipe"),
]
MORE_LAYOUTS = [
    *("cp3", "pp3 interleaved", "ddp2 tp2", "ddp2 cp2", "cp2 pp2", "tp2 sp fsdp2 ac"),
    *("ddp2 pp2", "fsdp2 pp2", "tp2 cp2", "tp2 pp2", "fsdp2 cp2 tp2 sp"),
    *("fsdp3 offload", "tp3 sp ac", "tp2 sp ddp2", "tp2 sp cp2", "pp2 fsdp2 interleaved ac", "pp4"),
    *("pp2 ddp2 fsdp2 zero2", "pp2 fsdp2 tp2"),
]
QUICK = [
    *product(ON_EVERY_MODEL, ["tied-uneven"]),
    *product(["one", "tp2"], ["untied-even"]),
    *zip(ON_UNEVEN_MODELS, cycle(UNEVEN_MODELS)),
]
ALL = [*product([*ON_EVERY_MODEL, "tp4"], MODELS), *product(ON_UNEVEN_MODELS + MORE_LAYOUTS, UNEVEN_MODELS)]
STEPS = make_steps()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make_model(tmp_path_factory.mktemp(name), **config) for name, config in MODELS.items()}


@pytest.fixture(scope="module")
def oracle(folders):
    return cache(lambda model: plain_training(folders[model], STEPS))


@pytest.mark.parametrize(("layout", "model"), quick_of(ALL, QUICK))
def test_layout(layout, model, folders, oracle):
    assert_same_training(our_training_on(layout, folders[model], STEPS), oracle(model))
