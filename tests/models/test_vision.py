"""Rows with pictures against transformers, a row at a time: each family, each layout, and each part that trains."""

from dataclasses import replace
from functools import cache
from itertools import pairwise, product

import pytest
import torch

from tests.models import vision_zoo, zoo
from tests.models.vision_zoo import MODELS, WITH_TOWER, steps_for, store_of
from tests.support.parity import (
    assert_close,
    assert_same_tensors,
    assert_same_training,
    make_steps,
    our_training_on,
    plain_training,
    with_engine,
)
from tests.support.tiers import quick_of, slow
from tests.transforms.oracles import in_our_names as peft_names
from tuner.core.batch import Batch, Row, Segment
from tuner.core.decode_cache import Tier, TokenRange
from tuner.core.model_inputs import PassContext
from tuner.core.prefixes import Sharing
from tuner.errors import UserError
from tuner.parallel.context_parallel import make_inputs

QUICK = [
    ("idefics3", "one", "none"),
    ("qwen3.5", "one", "projector"),
    ("gemma3", "one", "all"),
    ("qwen3-vl", "tp2 pp2", "all"),
    ("gemma4", "cp2", "all"),
]
EVERY = [
    *product(MODELS, ["one"], ["none", "projector", "all"]),
    *product(MODELS, ["tp2 pp2", "cp2 fsdp2"], ["all"]),
    *product(["qwen3-vl", "gemma4"], ["tp2 sp cp2 ac", "ddp2 pp2 interleaved", "fsdp2 pp2 gpipe"], ["all"]),
    *product(["idefics3", "gemma4"], ["fsdp2 offload", "tp2 sp fsdp2"], ["none", "projector"]),
    ("gemma4", "cp2", "all"),
    ("qwen3.5-moe", "fsdp2 ep2", "all"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_zoo.folders_of(tmp_path_factory)


@pytest.fixture(scope="module")
def oracle(folder):
    return cache(lambda family, train: vision_zoo.their_training(folder(family), train))


def without_key_biases(training):
    for tensors in (step.gradients for step in training.steps):
        for name in list(filter(vision_zoo.is_key_bias, tensors)):
            del tensors[name]
    return training


def train(folder, layout, settings):
    return without_key_biases(our_training_on(layout, folder, steps_for(store_of(folder)), settings, WITH_TOWER))


@pytest.mark.parametrize(("family", "layout", "part"), quick_of(EVERY, QUICK))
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


def test_a_picture_is_encoded_once_and_shared_only_by_its_own_rows(folder):
    store = store_of(folder("idefics3"))
    rows = steps_for(store)[0]
    batch = Batch.from_rows(rows, Sharing())
    # Three rows begin alike with picture 0. The pack's two sequences have picture 3 at different places.
    assert sorted(span.picture.digest for span in batch.images) == ["0", "1", "2", "3", "3"]
    with_engine(folder("idefics3"), "", lambda engine: engine.forward_backward([batch]), **WITH_TOWER)
    assert store.encoded == 4


def test_the_key_of_frozen_features_follows_the_weights(folder):
    keys = []

    class Noting(vision_zoo.Store):
        def features(self, picture, encoder):
            keys.append(encoder.key)
            return super().features(picture, encoder)

    def use(engine):
        batch = Batch.from_rows(steps_for(Noting("idefics3"))[1])
        engine.forward_backward([batch])
        engine.update_weights()
        engine.forward_backward([batch])
        dict(engine.stages.named_parameters())["model.vision_model.post_layernorm.bias"].detach().add_(1)
        engine.forward_backward([batch])

    for settings in ("", "lora.rank=2", "vision.train=projector"):
        with_engine(folder("idefics3"), settings, use, **WITH_TOWER)
    assert keys[0] == keys[1] == keys[3] != keys[2]
    assert keys[6] == keys[7] not in keys[:6]  # the tower's output, before the projector


@pytest.mark.parametrize("family", ["idefics3", *slow("smolvlm", "qwen3-vl", "qwen3-vl-moe")])
def test_text_alone_builds_no_tower(family, folder):
    steps, model = make_steps(sizes=(3,)), folder(family)
    ours = our_training_on("one", model, steps)
    assert not any(map(vision_zoo.is_vision, ours.weights))
    assert_same_training(ours, zoo.in_our_names(plain_training(model, steps, change=zoo.text_only), model))


@pytest.mark.parametrize("family", ["gemma3", *slow("idefics3", "qwen3-vl", "qwen3.5", "gemma4")])
def test_a_cache_takes_pictures_after_what_it_holds(family, folder):
    """In three passes: an opening, a picture with some text, and a second picture with the rest."""
    sequence = vision_zoo.sequence_of(store_of(folder(family)), 0, [5, 6, 7], 1, [8, 9], 0, [10, 11, 12])
    whole = Batch.from_rows([Row(0, [sequence])])
    cuts = [0, 3, sequence.images[1].start - 1, len(whole.tokens)]

    def last_logits(engine):
        (stage,) = engine.stages
        cache = stage.new_cache([Tier(1, 64)], engine.mesh.device)
        cache.assign(0, None, 0)
        for start, stop in pairwise(cuts):
            part = replace(
                whole,
                tokens=whole.tokens[start:stop],
                position_ids=whole.position_ids[start:stop],
                rope_positions=None if whole.rope_positions is None else whole.rope_positions[start:stop],
                images=tuple(span.shifted(-start) for span in whole.images if start <= span.start < stop),
                segments=(Segment(0, stop - start),),
                target_positions=torch.tensor([stop - start - 1]),
            )
            cache.begin([TokenRange(0, start, stop)])
            inputs = make_inputs(part, engine.mesh, PassContext(cache=cache))
            logits = stage(None, inputs, score=lambda head: head.frozen_logits(torch.tensor([0])))
        return logits[0]

    ours = with_engine(folder(family), "", torch.no_grad()(last_logits), **WITH_TOWER)
    theirs = zoo.load(folder(family))(torch.tensor(sequence.tokens)[None], **vision_zoo.image_inputs(sequence))
    torch.testing.assert_close(ours, theirs.logits[0, -2], atol=2e-5, rtol=0)


@pytest.mark.slow
def test_experts_that_are_stored_transposed_as_qwen_publishes_them(folder, oracle, tmp_path):
    model = folder("qwen3-vl-moe")
    stacks = {name: each.detach() for name, each in zoo.load(model).named_parameters() if ".experts." in name}
    others = dict.fromkeys(name for name in zoo.stored_tensors(model) if ".experts." in name)
    for form in (stacks, {name: each.mT.contiguous() for name, each in stacks.items()}):
        ours = train(zoo.with_tensors(model, tmp_path, others | form), "one", "")
        assert_same_training(ours, oracle("qwen3-vl-moe", "none"))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("idefics3", "one"), *slow(("qwen3-vl", "tp2 sp fsdp2 ac"), ("gemma3", "one"), ("gemma4", "cp2 pp2"))],
)
def test_an_adapter_of_pefts_on_the_tower_trains_as_in_peft(family, layout, folder, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    torch.manual_seed(0)
    settings = LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(zoo.load(folder(family)), settings).save_pretrained(tmp_path)
    steps = steps_for(store_of(folder(family)))[:2]
    theirs = plain_training(
        folder(family),
        steps,
        change=lambda model: PeftModel.from_pretrained(model, tmp_path, is_trainable=True),
        image_inputs=vision_zoo.image_inputs,
    )
    ours = our_training_on(layout, folder(family), steps, f"lora.adapter={tmp_path}", WITH_TOWER)
    for step, wanted in zip(ours.steps, theirs.steps, strict=True):
        assert step.loss == pytest.approx(wanted.loss, rel=1e-5)
        assert_same_tensors(step.gradients, vision_zoo.in_our_names(peft_names(wanted.gradients)), 1e-4, "gradient")
    assert any(map(vision_zoo.is_vision, ours.steps[0].gradients))


@pytest.mark.parametrize(
    ("targets", "parts"),
    [
        ("all-linear", set()),
        *slow(("q_proj", set()), ("q_proj,projector", {"connector"})),
        ("vision_model.*.q_proj", {"vision_model"}),
    ],
)
def test_lora_adapts_the_tower_and_the_projector_only_by_name(targets, parts, folder):
    names = with_engine(folder("idefics3"), f"lora.targets=[{targets}]", lambda e: list(e.stages.specs), **WITH_TOWER)
    assert {name.split(".")[1] for name in names if ".adapter." in name} - {"layers"} == parts


@pytest.mark.slow
def test_an_adapters_dropout_in_the_tower_is_the_same_on_every_layout(folder):
    model, settings = folder("idefics3"), "lora.targets=[tower,projector] lora.dropout=0.3"
    alone = train(model, "one", settings)
    assert_same_training(train(model, "cp2 fsdp2 ac", settings), alone)
    assert alone.steps[1].grad_norm != train(model, "one", "lora.targets=[tower,projector]").steps[1].grad_norm


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ("vision.train=all", {}, "no row has an image, so nothing there would train"),
        ("lora.targets=[tower]", {}, "no row has an image, so tower would not train"),
        ("lora.targets=[projector] vision.train=projector", WITH_TOWER, "adapts it too"),
        ("lora.targets=[vision_model.*.qkv]", WITH_TOWER, "matches no linear layer of the tower"),
        ("", {}, "built without its vision tower"),
    ],
)
def test_refusals(settings, options, message, folder):
    with pytest.raises(UserError, match=message):
        our_training_on("one", folder("idefics3"), steps_for(store_of(folder("idefics3"))), settings, options)
