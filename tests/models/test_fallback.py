"""Models that train through transformers, against a plain transformers loop."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.models import zoo
from tests.support.parity import (
    assert_same_tensors,
    assert_same_training,
    config_for,
    make_steps,
    our_training,
    plain_training,
    with_engine,
)
from tests.support.ranks import on_shared_ranks
from tests.support.tiers import slow
from tuner.assembly.build import check_tp_plan
from tuner.config.layout import check_layout
from tuner.core.batch import Batch, Segment
from tuner.errors import UserError
from tuner.models.hub import find_model
from tuner.parallel.context_parallel import make_inputs

STEPS = make_steps(sizes=(3, 1))  # ranks get different numbers of rows, and then one gets none
FSDP, DDP, RECOMPUTE = (
    "data_parallel_shard_dim=2",
    "data_parallel_replicate_dim=2",
    "enable_activation_checkpointing=true",
)
CASES = [
    *[("lfm2", FSDP), ("gpt2", FSDP), ("gemma4-mish", f"{FSDP} {RECOMPUTE}"), ("olmoe", DDP)],
    *slow(("gemma4-mish", FSDP), ("olmoe", FSDP), ("phi2", FSDP)),
]
EXPORTED = ["olmoe", *slow("lfm2", "gemma4-mish")]
LORA = "lora.rank=2 lora.dropout=0.2"
MIXED = ["olmoe", *slow("gemma4-mish")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dropping = {"dropping": ("gpt2", zoo.GPT2)}  # GPT-2 drops a tenth of its values by default
    return zoo.folders_of(zoo.FALLBACK | dropping, tmp_path_factory)


@pytest.fixture(scope="module")
def oracle(folder):
    return cache(lambda name: zoo.in_our_names(plain_training(folder(name), STEPS, change=zoo.text_only), folder(name)))


def on_two_ranks(folder, settings):
    return on_shared_ranks(2, our_training, folder, settings, STEPS)[0]


@pytest.mark.parametrize("name", ["phi2", "cohere", "bloom", "idefics3"])
def test_one_process(name, folder, oracle):
    assert_same_training(our_training(folder(name), "", STEPS), oracle(name))


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_two_ranks(name, settings, folder, oracle):
    assert_same_training(on_two_ranks(folder(name), settings), oracle(name))


@pytest.mark.parametrize("name", MIXED)
def test_mixed_precision(name, folder, oracle):
    losses = [step.loss for step in on_two_ranks(folder(name), f"{FSDP} dtype=mixed").steps]
    assert losses == pytest.approx([step.loss for step in oracle(name).steps], rel=0.01)


@pytest.mark.parametrize("name", EXPORTED)
def test_export(name, folder, oracle, tmp_path):
    on_shared_ranks(2, zoo.train_and_export, folder(name), FSDP, STEPS, tmp_path / "export")
    zoo.assert_export_is(tmp_path / "export", folder(name), oracle(name))


def test_dropout_is_the_same_on_two_ranks(folder, oracle):
    alone = our_training(folder("dropping"), "", STEPS)
    assert abs(alone.steps[0].loss - oracle("gpt2").steps[0].loss) > 1e-4
    assert_same_training(on_two_ranks(folder("dropping"), f"{FSDP} {RECOMPUTE}"), alone)


def test_lora_is_the_same_on_two_ranks(folder):
    ours = on_two_ranks(folder("gemma4-mish"), f"{FSDP} {RECOMPUTE} {LORA}")
    assert_same_training(ours, our_training(folder("gemma4-mish"), LORA, STEPS))


@pytest.mark.parametrize("name", ["gpt2", "lfm2"])
def test_lora_gradients_follow_from_the_full_ones(name, folder, oracle):
    """While b is zero, its gradient is scale * the weight's gradient @ a.T, and a's is zero."""
    ours = our_training(folder(name), "lora.rank=2 lora.alpha=6 optimizer.weight_decay=0", STEPS[:1])
    full = oracle(name).steps[0].gradients
    expected = {
        key: 3 * full[key.replace("adapter.b", "weight")] @ ours.weights[key.replace("adapter.b", "adapter.a")].T
        for key in ours.weights
        if key.endswith("adapter.b")
    }
    assert len(expected) >= 8
    assert_same_tensors({key: ours.steps[0].gradients[key] for key in expected}, expected, 1e-4, "gradient")


def test_a_shared_prefix_reaches_recurrent_layers(folder):
    tokens, none = torch.arange(10, 22), torch.zeros(8, dtype=torch.int64)
    batch = replace(
        Batch.from_rows([]),
        tokens=tokens,
        position_ids=torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7]),
        segments=(Segment(0, 4), Segment(4, 4, 0), Segment(8, 4, 0)),
        target_positions=torch.arange(4, 12),
        target_tokens=none,
    )

    def logits(engine):
        inputs = make_inputs(batch, engine.mesh)
        return engine.stages[0](None, inputs, score=lambda head: head.map_logits(lambda logits, _: logits)).detach()

    model = zoo.load(folder("lfm2"))
    expected = [model(torch.cat([tokens[:4], ending])[None]).logits[0, 4:] for ending in tokens[4:].chunk(2)]
    ours = with_engine(folder("lfm2"), "", logits)
    torch.testing.assert_close(ours, torch.cat(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("key", ["tensor_parallel_dim", "context_parallel_dim", "pipeline_parallel_dim"])
def test_other_layouts_are_refused(key, folder):
    cfg = config_for(folder("gpt2"), f"{key}=2")
    with pytest.raises(UserError, match=rf"(?s){key} is 2.*model_type 'gpt2'.*DDP and FSDP only.*Set {key}=1"):
        check_tp_plan(cfg, find_model(cfg.model).architecture, check_layout(cfg, 2))


def test_logits_unlike_those_of_transformers_are_refused(folder, monkeypatch):
    from transformers import GPT2LMHeadModel

    forward = GPT2LMHeadModel.forward

    def sharpened(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits *= 1.01
        return output

    monkeypatch.setattr(GPT2LMHeadModel, "forward", sharpened)
    with pytest.raises(UserError, match="differ from transformers' own"):
        our_training(folder("gpt2"), "", STEPS)


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    sizes = {"vocab_size": 263, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = zoo.make(tmp_path, "bert-generation", sizes, intermediate_size=16, initializer_range=0.5)
    with pytest.raises(UserError, match="a token sees those after it"):
        our_training(encoder, "", STEPS)


def test_a_missing_expert_is_refused(folder, tmp_path):
    broken = zoo.with_tensors(folder("olmoe"), tmp_path, {"model.layers.0.mlp.experts.3.up_proj.weight": None})
    with pytest.raises(UserError, match=r"has 21 tensors for model.layers.0.mlp.experts.gate_up_proj"):
        our_training(broken, "", STEPS)


def test_added_tokens_grow_both_of_gemma_4s_embeddings(folder):
    steps = make_steps(sizes=(3,), vocab_size=400)
    weights = our_training(folder("gemma4-mish"), "", steps, {"vocab_size": 400}).weights
    assert len(weights["model.embed_tokens.weight"]) == len(weights["model.embed_tokens_per_layer.weight"]) == 400
