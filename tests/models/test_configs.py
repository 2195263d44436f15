"""config.json: each RoPE scaling, as transformers 4 and 5 write it; absent keys; and what is refused."""

import json
import shutil
import sys
from dataclasses import asdict

import pytest
import torch

from tests.models import zoo
from tuner.errors import UserError
from tuner.models.fallback.architecture import FallbackArchitecture
from tuner.models.families import FAMILIES, architecture_of, keys_read

TOKENS = torch.randint(0, 259, (60,), generator=torch.Generator().manual_seed(0))
FIRST_LIMIT = {"original_max_position_embeddings": 32}
SCALINGS = {
    "default": {},
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | FIRST_LIMIT,
    "yarn": {"factor": 16.0} | FIRST_LIMIT,
    "yarn tuned": {"factor": 16.0, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.4},
    "yarn mscale": {"factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.5} | FIRST_LIMIT,
    "longrope": {"factor": 16.0, "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]} | FIRST_LIMIT,
}
LLAMA = {"model_type": "llama", **zoo.SIZES}


def assert_same_logits(folder, tokens=TOKENS):
    torch.testing.assert_close(zoo.our_logits(folder, tokens), zoo.their_logits(folder, tokens), atol=3e-5, rtol=0)


@pytest.fixture
def llama(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "llama")


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_scaling(scaling, version, llama):
    kind, values = scaling.split()[0], SCALINGS[scaling]
    if version == 5:
        zoo.edit_config(llama, rope_parameters={"rope_type": kind, "rope_theta": 70.0} | values)
    else:
        old_form = {"rope_theta": 70.0, "rope_scaling": {"type": kind} | values if values else None}
        zoo.edit_config(llama, without=["rope_parameters"], **old_form)
    assert_same_logits(llama)


@pytest.mark.parametrize("length", [12, 13])
def test_longrope_changes_at_the_length_where_it_does_in_transformers(length, tmp_path):
    assert_same_logits(zoo.make(tmp_path, *zoo.NATIVE["phi4-mini"]), TOKENS[:length])


def test_dynamic_rope_past_the_limit_is_refused(llama):
    zoo.edit_config(llama, max_position_embeddings=32, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(UserError, match=r"Set tokenizer.max_seq_len to 32"):
        zoo.our_logits(llama, TOKENS)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu", "relu2"])
def test_activations(activation, llama):
    """The decoder lacks the last, so transformers runs it."""
    zoo.edit_config(llama, hidden_act=activation)
    architecture = architecture_of(json.loads((llama / "config.json").read_text()), "m")
    assert isinstance(architecture, FallbackArchitecture) == (activation == "relu2")
    assert_same_logits(llama)


@pytest.mark.parametrize(
    ("family", "without", "changes"),
    [
        ("gemma", [], {"hidden_act": "gelu"}),
        ("gemma2", ["layer_types", "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"], {}),
        ("gemma3", ["layer_types", "rope_parameters"], {"sliding_window_pattern": 3}),
        ("qwen2", ["layer_types"], {}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("mistral", [], {"sliding_window": None}),
        ("mistral", [], zoo.ALTERNATING),
        ("phi3", [], {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
    ],
)
def test_configs_as_they_were_published(family, without, changes, tmp_path):
    assert_same_logits(zoo.edit_config(zoo.make(tmp_path, *zoo.NATIVE[family]), without=without, **changes))


@pytest.mark.parametrize("model_type", ["gemma4_text", "gpt_oss", "glm4_moe", "glm4_moe_lite", "deepseek_v3"])
def test_absent_keys_besides_the_sizes_mean_what_they_do_in_transformers(model_type):
    from transformers import AutoConfig

    full = AutoConfig.for_model(model_type).to_dict()
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    sizes += ["moe_intermediate_size", "n_routed_experts", "num_local_experts"]
    bare = {key: full[key] for key in ["model_type", *sizes] if key in full}
    assert architecture_of(bare, "m") == architecture_of(full, "m")


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3"])
def test_absent_keys_mean_what_they_do_in_transformers(model_type):
    from transformers import AutoConfig

    full = AutoConfig.for_model(model_type).to_dict()
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    bare = {key: full[key] for key in ["model_type", *([] if model_type in ("gemma2", "gemma3_text") else sizes)]}
    ours, theirs = (asdict(architecture_of(config, "m")) for config in (bare, full))
    for layer in (*ours["layers"], *theirs["layers"]):
        layer["mixer"]["rope"]["parameters"].setdefault("partial_rotary_factor", 1.0)
    assert ours == theirs


WITH_TOWERS = {"gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"}  # their text parts are families too
WITH_TOWERS |= {"idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe"}
SWITCHES = {name: ["use_sliding_window"] for name in ("qwen2", "qwen3", "qwen3_moe", "smollm3")}
SWITCHES["gemma4_text"] = ["enable_moe_block"]


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - WITH_TOWERS))
def test_every_setting_of_transformers_is_read_or_changes_no_training(model_type):
    """A release of transformers that gives a family a new one fails here."""
    from transformers import AutoConfig, PretrainedConfig

    switched_on = dict.fromkeys(SWITCHES.get(model_type, ()), True)
    if model_type == "gemma4_text":
        switched_on |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    config = AutoConfig.for_model(model_type, **switched_on).to_dict()
    checked_for_all = {"use_bidirectional_attention"}
    no_effect = {"bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "use_cache"}
    unused_by_transformers = {"pretraining_tp", "embd_pdrop", "_sliding_window_pattern"}
    no_effect |= {"qk_head_dim"}  # the sum of two other keys
    known = keys_read(config, "m") | PretrainedConfig().to_dict().keys()
    assert config.keys() - known <= checked_for_all | no_effect | unused_by_transformers


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "phi3", "resid_pdrop": 0.1},
        {"hidden_act": "mish"},
        {"model_type": "qwen3", "layer_types": ["chunked_attention"] * 3},
    ],
    ids=str,
)
def test_what_the_decoder_lacks_goes_to_transformers(changes):
    assert isinstance(architecture_of(LLAMA | changes, "m"), FallbackArchitecture)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "needs a positive whole number for hidden_size"),
        ({"num_hidden_layers": "3"}, "needs a positive whole number for num_hidden_layers, and has '3'"),
        ({"tie_word_embeddings": "false"}, "needs true or false for tie_word_embeddings, and has 'false'"),
        ({"rope_scaling": "yarn"}, "needs an object for rope_scaling"),
        ({"num_key_value_heads": 4}, "6 heads, which its 4 KV heads do not divide"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised weights"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "model code of its own"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor, which this family does not use"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "'llama3' without low_freq_factor"),
        ({"rope_scaling": zoo.LONGROPE}, "needs 4 numbers in each of short_factor and long_factor"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "is refused by transformers .*spiral"),
        ({"hidden_act": "wobble"}, "is refused by transformers .*wobble"),
        ({"is_causal": False}, "bidirectional attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "which Gemma 3 does not use"),
        ({"model_type": "gemma3", "text_config": {"final_logit_softcapping": 30.0}}, "beside a vision tower"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "1 layer_types for 3 layers"),
        ({"model_type": "qwen2"} | zoo.ALTERNATING, "use_sliding_window is off"),
        ({"model_type": "olmoe", "output_router_logits": True}, "balancing loss that tune does not add"),
        ({"model_type": "homemade"}, "model_type 'homemade', which neither tune nor transformers"),
        ({"model_type": None}, "has no model_type"),
        ({"model_type": "t5"}, "no causal language model"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(UserError, match=f"^m/config.json .*{message}"):
        architecture_of(LLAMA | changes, "m/config.json")


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert architecture_of(LLAMA | {"model_type": "qwen3"}, "m").attentions[0].qk_norm
    with pytest.raises(UserError, match=r"(?s)model_type 'gpt2'.*\.\[transformers\].* in your clone"):
        architecture_of({"model_type": "gpt2"}, "m")
