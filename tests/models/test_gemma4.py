"""What crosses Gemma 4's blocks besides the hidden states. test_families.py has what every family is held to."""

import json
from functools import cache

import pytest
import torch

from tests.evaluation.answering import our_tokens, their_tokens
from tests.models import zoo
from tests.support.layouts import settings_of
from tests.support.parity import assert_same_training, config_for, on_layout, our_training, plain_training, with_engine
from tests.support.prefixes import branching_steps
from tests.support.tiers import slow
from tuner.core.batch import Batch, Row, TokenSequence
from tuner.core.decode_cache import Tier, TokenRange
from tuner.core.model_inputs import PassContext
from tuner.errors import UserError
from tuner.models.builder import build_stage
from tuner.models.families import architecture_of
from tuner.parallel.context_parallel import make_inputs
from tuner.parallel.tp_plan import plan_for

STEPS = branching_steps()[:1]
TOKENS = torch.arange(20)
# Layers 1 and 2 make the keys and values of the last three. On 4 stages, one only passes those of layer 1 on.
DEEP = zoo.GEMMA4 | {"num_hidden_layers": 6, "num_kv_shared_layers": 3}
DEEP["layer_types"] = [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "sliding", "full")]
DEEP["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.4, "rope_theta": 50.0, "factor": 2.0},
}
PLAN = {f"model.layers.*.mlp.{name}_proj": "colwise" for name in ("gate", "up")}
PLAN["model.layers.*.mlp.down_proj"] = "rowwise"


def plan_setting(plan):
    return " ".join(f"tensor_parallel_plan.{pattern}={style}" for pattern, style in plan.items())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return zoo.make(tmp_path_factory.mktemp("gemma4"), "gemma4_text", DEEP)


@pytest.fixture(scope="module")
def oracle(model):
    return cache(lambda: plain_training(model, STEPS))


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("one", ""),
        ("tp2 sp pp2 ac", ""),
        *slow(("cp2 fsdp2 ac", ""), ("pp4", "")),
        *slow(("tp2 pp2", ""), ("tp2 pp2", plan_setting(PLAN)), ("pp2 fsdp2 interleaved", ""), ("pp2 cp2 gpipe", "")),
        *slow(("fsdp2 offload", "enable_activation_offloading=true"), ("one", "compile=true")),
    ],
)
def test_rows_that_share_prefixes(layout, settings, model, oracle):
    ours = on_layout(layout, our_training, model, f"{settings_of(layout)} {settings}", STEPS, None, 4)
    assert_same_training(ours, oracle())


@pytest.mark.parametrize("layout", ["pp2", *slow("tp2 pp2", "tp2 sp pp2", "pp4")])
def test_greedy_answers_across_stages(layout, model):
    prompts, most = [[7, 8, *range(20, 31)], [7, 8, 40], [7, 8, 50, 51]], [4, 9, 3]
    expected = [their_tokens(zoo.load(model), *each, [262]) for each in zip(prompts, most, strict=True)]
    assert on_layout(layout, our_tokens, model, prompts, most, [262], *settings_of(layout).split()) == expected


def test_the_cache_holds_shared_keys_and_values_once(model):
    def held_and_planned(engine):
        (stage,), batch = (
            engine.stages,
            Batch.from_rows([Row(0, [TokenSequence(0, TOKENS.numpy(), TOKENS.numpy() > 0)])]),
        )
        held = stage.new_cache([Tier(1, 19)], torch.device("cpu"))
        held.begin([TokenRange(0, 0, 19)])
        with torch.no_grad():
            stage(None, make_inputs(batch, engine.mesh, PassContext(cache=held)), score=lambda head: None)
        return sum(each.whole.nbytes for each in held._layers.values()), stage.architecture.cache_bytes(19, 1, 4)

    assert with_engine(model, "", held_and_planned) == (2 * 19 * 3 * (8 + 16 + 8) * 4,) * 2


def test_a_plan_must_shard_a_layer_as_it_does_those_that_share_its_keys(model):
    plan = {f"model.layers.1.self_attn.{name}_proj": "rowwise" if name == "o" else "colwise" for name in "qkvo"}
    stage = build_stage(architecture_of(json.loads((model / "config.json").read_text()), "m"))
    with pytest.raises(UserError, match="Layers that share keys and values are sharded alike"):
        plan_for(config_for(model, f"tensor_parallel_dim=2 {plan_setting(plan)}"), stage)


def test_the_published_files_have_global_sizes_and_unused_weights(tmp_path):
    changes = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    saved = zoo.make(tmp_path / "saved", "gemma4", zoo.NATIVE["gemma4-vision"][1], text_config=zoo.GEMMA4 | changes)
    unused = {f"model.language_model.layers.2.self_attn.{name}.weight": torch.randn(8) for name in ("k_norm", "v_proj")}
    published = zoo.with_tensors(saved, tmp_path / "published", unused)
    text = json.loads((saved / "config.json").read_text())["text_config"]
    assert text.pop("per_layer_config") and "global_head_dim" not in text
    zoo.edit_config(published, text_config=text | changes | {"global_head_dim": 16})
    torch.testing.assert_close(zoo.our_logits(published, TOKENS), zoo.their_logits(saved, TOKENS), atol=2e-5, rtol=0)
    zoo.train_and_export(published, "", [], tmp_path / "export")
    torch.testing.assert_close(zoo.stored_tensors(tmp_path / "export"), zoo.stored_tensors(published), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_shared_layers": 5}, "no layer to make the keys and values of layer 1"),
        ({"num_kv_shared_layers": 9}, "no layer to make the keys and values of layer 0"),
        ({"vocab_size_per_layer_input": 100}, "per-layer embeddings for 100 of its 263 tokens"),
        ({"rope_parameters": {"rope_theta": 10.0}}, "no section for full_attention"),
    ],
)
def test_a_config_that_contradicts_itself_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        architecture_of({"model_type": "gemma4_text"} | DEEP | changes, "config.json")
