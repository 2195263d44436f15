"""Each native family against transformers, on rows longer than its window."""

import json
from functools import cache
from itertools import product

import pytest
import torch

from tests.models import zoo
from tests.support.layouts import settings_of
from tests.support.parity import (
    assert_same_training,
    make_steps,
    on_layout,
    our_training,
    our_training_on,
    plain_training,
)
from tests.support.prefixes import branching_steps
from tests.support.tiers import quick_of, slow

STEPS = make_steps(sizes=(4, 1))
TOKENS = torch.randint(0, 259, (23,), generator=torch.Generator().manual_seed(0))
CASES = [
    *quick_of(product(["tp2"], zoo.NATIVE), product(["tp2"], zoo.KINDS)),
    *slow(*product(["tp2 pp2"], zoo.NATIVE)),
    ("cp2", "mistral"),
    *slow(("cp2 fsdp2", "mistral"), ("tp2 sp cp2 ac", "gemma3")),
    *slow(*product(["cp2 fsdp2"], ["gemma2", "phi4-mini"]), *product(["tp2 sp cp2 ac"], ["qwen3", "gemma2"])),
    *slow(("tp2 fsdp2", "qwen3")),
]
EXPORTED = ["phi4-mini", *slow("gemma3-vision")]  # from several ranks; the others from one


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return zoo.folders_of(zoo.NATIVE, tmp_path_factory)


@pytest.fixture(scope="module")
def oracle(folder):
    return cache(lambda name: zoo.in_our_names(plain_training(folder(name), STEPS, change=zoo.text_only), folder(name)))


@pytest.fixture(scope="module")
def dropping(tmp_path_factory):
    return zoo.make(tmp_path_factory.mktemp("dropping"), *zoo.NATIVE["gemma2"], attention_dropout=0.3)


@pytest.mark.parametrize("family", zoo.NATIVE)
def test_logits(family, folder):
    ours, theirs = zoo.our_logits(folder(family), TOKENS), zoo.their_logits(folder(family), TOKENS)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", zoo.NATIVE)
def test_gradients_in_one_process(family, folder, oracle):
    assert_same_training(our_training(folder(family), "", STEPS), oracle(family))


@pytest.mark.parametrize("family", quick_of(zoo.NATIVE, [*zoo.KINDS, "granitemoe", "mixtral", "ministral3-vision"]))
def test_export(family, folder, oracle, tmp_path):
    export = tmp_path / "export"
    zoo.train_and_export(folder(family), "", STEPS, export)
    zoo.assert_export_is(export, folder(family), oracle(family))
    logits = zoo.their_logits(export, TOKENS)
    torch.testing.assert_close(zoo.our_logits(export, TOKENS), logits, atol=2e-5, rtol=0)

    # What transformers 4 reads of config.json must describe the same model.
    config = json.loads((export / "config.json").read_text())
    del config.get("text_config", config)["rope_parameters"]
    (export / "config.json").write_text(json.dumps(config))
    assert torch.equal(zoo.their_logits(export, TOKENS), logits)
    torch.testing.assert_close(zoo.our_logits(export, TOKENS), logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("layout", "family"), CASES)
def test_layout(layout, family, folder, oracle):
    assert_same_training(our_training_on(layout, folder(family), STEPS), oracle(family))


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ("cp2 ep2", "gpt-oss"),
        ("cp2 ep2", "deepseek-v3"),
        *slow(*product(["cp2 fsdp2 ep2"], ["gemma4-moe", "gpt-oss", "deepseek-v3"])),
        *slow(*product(["tp2 sp pp2 ac"], ["gpt-oss", "deepseek-v3"])),
        *slow(*product(["cp2 fsdp2 ep4 ac", "tp2 sp cp2 ep2"], ["gemma4-moe", "gpt-oss", "glm4-moe", "glm4-moe-lite"])),
    ],
)
def test_rows_that_share_prefixes(layout, family, folder):
    steps = branching_steps()[:1]
    ours = on_layout(layout, our_training, folder(family), settings_of(layout), steps, None, 4)
    assert_same_training(ours, plain_training(folder(family), steps))


@pytest.mark.parametrize("family", slow("gemma4-vision", "gemma4-moe", "gpt-oss", "deepseek-v3"))
@pytest.mark.parametrize("settings", ["dtype=mixed", "dtype=bf16 enable_activation_checkpointing=true", "compile=true"])
def test_losses_at_lower_precision_and_compiled(family, settings, folder, oracle):
    """Rounding sends some tokens to other experts, so only the losses are close."""
    losses = [step.loss for step in our_training(folder(family), settings, STEPS).steps]
    assert losses == pytest.approx([step.loss for step in oracle(family).steps], rel=0.01)


@pytest.mark.parametrize("family", EXPORTED)
def test_export_from_ranks(family, folder, oracle, tmp_path):
    on_layout("tp2 pp2", zoo.train_and_export, folder(family), settings_of("tp2 pp2"), STEPS, tmp_path / "export")
    zoo.assert_export_is(tmp_path / "export", folder(family), oracle(family))


def test_dropout_within_a_window_is_the_same_on_ranks(dropping, oracle):
    alone = our_training(dropping, "", STEPS)
    assert abs(alone.steps[0].loss - oracle("gemma2").steps[0].loss) > 1e-4
    assert_same_training(our_training_on("tp2 sp cp2 ac", dropping, STEPS), alone)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt-oss"])
def test_rows_longer_than_a_tile_of_queries(family, folder, oracle, monkeypatch):
    monkeypatch.setattr("tuner.models.attention_kernels._QUERIES_AT_ONCE", 4)
    assert_same_training(our_training(folder(family), "", STEPS), oracle(family))


class ThroughLogProbs:
    def count(self, batch):
        return batch.target_count

    def loss_sum(self, head, batch):
        return -head.log_probs().sum()


class ThroughLogits(ThroughLogProbs):
    def loss_sum(self, head, batch):
        def losses(logits, index):
            return torch.nn.functional.cross_entropy(logits, head.tokens[index], reduction="none")

        return head.map_logits(losses).sum()


@pytest.mark.parametrize("objective", [ThroughLogProbs, ThroughLogits])
def test_every_path_of_the_head_has_the_soft_cap(objective, folder, oracle, monkeypatch):
    monkeypatch.setattr("tuner.core.ops.output_layer._CHUNK_LOGITS", {"cpu": 263 * 7})
    assert_same_training(our_training(folder("gemma2"), "", STEPS, {"objective": objective()}), oracle("gemma2"))
