"""Each method on each layout against peft and torchao: three steps of losses, norms and gradients, then the weights."""

from functools import cache, partial
from itertools import product
from typing import NamedTuple

import pytest
import torch

from tests.support.parity import (
    assert_same_tensors,
    assert_same_training,
    make_steps,
    our_training,
    our_training_on,
)
from tests.support.tiers import slow
from tests.transforms.oracles import dequantise_base, fake_quantise, make_adapter, their_training, trained_only
from tuner.core.dropout import Dropout


class Method(NamedTuple):
    model: str
    adapter: dict | None  # peft's settings for the adapter that both sides start from
    settings: str = ""
    before: object = None
    after: object = None


ROWS = [3, 40, 131, 132, 200, 258]  # on both sides of TP 2's cut
NF4 = {"settings": "lora.quantize_base=true", "before": dequantise_base}
# TP 2 cuts groups of 24 in both rowwise layers.
QAT = {"settings": "qat.group_size=24", "after": partial(fake_quantise, bits=4, group=24, activations=False)}
METHODS = {
    "lora": Method("tied", {"trainable_token_indices": ROWS}),
    "lora-some": Method("untied", {"target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True}),
    "dora": Method("untied", {"use_dora": True, "trainable_token_indices": {"embed_tokens": ROWS, "lm_head": ROWS}}),
    "qlora": Method("tied", {"target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"]}, **NF4),
    "qdora": Method("untied", {"use_dora": True}, **NF4),
    "qat": Method("untied", None, **QAT),
    "qat-lora": Method("tied", {}, **QAT),
}
CASES = [
    *product(["one"], METHODS),
    *[("pp2", "lora"), ("tp2 fsdp2", "qlora"), ("fsdp2 offload", "qdora")],
    *slow(("pp2", "dora"), ("pp2", "qat"), ("ddp2", "lora")),
    *slow(*product(["tp2 fsdp2"], ["lora", "qat-lora"]), ("cp2 ac", "qdora"), ("tp2 sp ac", "dora")),
    *slow(*product(["pp2"], ["qlora", "qat-lora"])),
    *slow(*product(["tp2 fsdp2"], ["dora", "qat", "lora-some", "qdora"]), *product(["cp2 ac"], ["lora", "qat"])),
    *slow(*product(["tp2 sp ac"], ["lora", "qlora"]), ("pp2 fsdp2 interleaved", "lora")),
]
# No oracle draws our masks, and rounded inputs make a step's last bits matter: these are held to one process.
DROPOUT = "lora.dropout=0.3 lora.use_dora=true lora.quantize_base=true"
ACTIVATIONS = "qat.group_size=24 qat.int8_activations=true"
STEPS = make_steps()


@pytest.fixture(scope="module")
def adapters(models, tmp_path_factory):
    def make(name):
        method = METHODS[name]
        if method.adapter is not None:
            return make_adapter(models(method.model), tmp_path_factory.mktemp(name), **method.adapter)

    return cache(make)


@pytest.fixture(scope="module")
def oracle(models, adapters):
    def train(name):
        method = METHODS[name]
        return their_training(models(method.model), STEPS, adapters(name), method.before, method.after)

    return cache(train)


@pytest.fixture(scope="module")
def trained(models, adapters):
    """By layout, and a method's name or settings."""

    def train(layout, name):
        if name not in METHODS:
            return trained_only(our_training_on(layout, models("untied"), STEPS[:2], name))
        start = f"lora.adapter={adapters(name)}" if adapters(name) else ""
        method = METHODS[name]
        return trained_only(our_training_on(layout, models(method.model), STEPS, f"{start} {method.settings}"))

    return cache(train)


@pytest.mark.parametrize(("layout", "method"), CASES)
def test_method(layout, method, trained, oracle):
    assert_same_training(trained(layout, method), oracle(method))


@pytest.mark.parametrize("layout", ["pp2", *slow("tp2 fsdp2")])
def test_new_adapters_and_their_dropout_are_those_of_one_process(layout, trained):
    ours, one = trained(layout, DROPOUT), trained("one", DROPOUT)
    assert_same_training(ours, one)


@pytest.mark.parametrize("layout", ["one", "pp2", *slow("tp2 fsdp2")])
def test_rounded_inputs(layout, trained, models):
    rounding = partial(fake_quantise, bits=4, group=24, activations=True)
    (wanted,), found = (
        their_training(models("untied"), STEPS[:1], after=rounding).steps,
        trained(layout, ACTIVATIONS),
    )
    unrounded = trained("one", "qat").steps[0]
    assert abs(found.steps[0].loss - wanted.loss) < 0.1 * abs(unrounded.loss - wanted.loss)
    assert_same_tensors(found.steps[0].gradients, wanted.gradients, 1e-2, "gradient")


@pytest.mark.parametrize("method", ["lora-some", "qdora"])
def test_dropout_goes_where_peft_puts_it(method, models, adapters, monkeypatch):
    def drop(x):
        return x * (torch.arange(x.shape[-1]) % 3 > 0) * 1.5

    def plant(model):
        for module in model.modules():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout["default"] = torch.nn.Dropout()
                module.lora_dropout["default"].forward = drop

    monkeypatch.setattr(Dropout, "forward", lambda self, x, *_: drop(x))
    model, settings, before = models(METHODS[method].model), METHODS[method].settings, METHODS[method].before
    (wanted,) = their_training(model, STEPS[:1], adapters(method), before, plant).steps
    (found,) = our_training(model, f"lora.adapter={adapters(method)} lora.dropout=0.3 {settings}", STEPS[:1]).steps
    assert found.loss == pytest.approx(wanted.loss, rel=1e-5)
    assert_same_tensors(found.gradients, wanted.gradients, 1e-4, "gradient")


@pytest.mark.parametrize("quantised", [False, True])
def test_new_adapters_start_as_the_frozen_model(quantised, models):
    settings = f"lora.use_dora=true lora.tokens=[5,200] lora.quantize_base={quantised}"
    wanted = their_training(models("tied"), STEPS[:1], before=dequantise_base if quantised else None)
    assert our_training(models("tied"), settings, STEPS[:1]).steps[0].loss == pytest.approx(wanted.steps[0].loss, 1e-6)


@pytest.mark.parametrize(("method", "dtype"), [("lora", "mixed"), ("qdora", "mixed"), ("qlora", "bf16")])
def test_bf16_stays_close(method, dtype, models, adapters, oracle):
    settings = f"lora.adapter={adapters(method)} dtype={dtype} {METHODS[method].settings}"
    found, wanted = our_training(models(METHODS[method].model), settings, STEPS[:1]), oracle(method).steps[0]
    assert found.steps[0].loss == pytest.approx(wanted.loss, rel=1e-2)
    assert_same_tensors(found.steps[0].gradients, wanted.gradients, 0.1, "gradient")
    kinds = {name in wanted.gradients: tensor.dtype for name, tensor in found.weights.items()}
    assert kinds == {True: torch.float32 if dtype == "mixed" else torch.bfloat16, False: torch.bfloat16}
