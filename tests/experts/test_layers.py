"""The shared layers of a mixture of experts against transformers' own, and the forms in which files hold them."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

from tests.models import zoo
from tests.support.parity import assert_same_tensors
from tuner.core.model_inputs import PassContext
from tuner.errors import UserError
from tuner.models.families import architecture_of
from tuner.models.mlp import ClampedSwiGLU, MLPSpec
from tuner.models.moe import MoESpec, SharedExpertSpec
from tuner.models.router import RouterSpec

HIDDEN, WIDTH, COUNT = 24, 16, 12
SIZES = {"hidden_size": HIDDEN, "num_experts_per_tok": 3, "moe_intermediate_size": WIDTH, "intermediate_size": WIDTH}
SHARED = MLPSpec(hidden_size=HIDDEN, intermediate_size=2 * WIDTH)
CLAMPED = ClampedSwiGLU(gain=1.702, limit=0.5)

LAYERS = {
    "sigmoid in groups, with a shared expert": (
        DeepseekV3MoE,
        ("deepseek_v3", {"n_routed_experts": COUNT, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}),
        {"scoring": "sigmoid", "selection_bias": True, "num_groups": 4, "top_groups": 2, "scale": 2.5},
        {"shared": SharedExpertSpec(mlp=SHARED)},
    ),
    "a gated shared expert": (
        Qwen3_5MoeSparseMoeBlock,
        ("qwen3_5_moe_text", {"num_experts": COUNT, "shared_expert_intermediate_size": 2 * WIDTH}),
        {},
        {"shared": SharedExpertSpec(mlp=SHARED, module_name="shared_expert", gate_name="shared_expert_gate")},
    ),
    "transposed and interleaved, with biases": (
        GptOssMLP,
        ("gpt_oss", {"num_local_experts": COUNT, "swiglu_limit": 0.5}),
        {"bias": True},
        {"router_name": "router", "bias": True, "transposed": True, "interleaved": True, "activation": CLAMPED},
    ),
}


class Inputs:
    context = PassContext()


@pytest.mark.parametrize("grouped", [False, True], ids=["in turn", "in one kernel"])
@pytest.mark.parametrize("tokens", [2, 77])  # two leave most experts without a token, and 77 make some padded
@pytest.mark.parametrize("layer", LAYERS)
def test_outputs_and_gradients(layer, tokens, grouped, monkeypatch):
    monkeypatch.setattr("tuner.core.ops.grouped_products.has_grouped_kernel", lambda _: grouped)
    monkeypatch.setattr("tuner.core.ops.grouped_products.prefers_onednn", lambda _: True)
    monkeypatch.setattr("tuner.core.ops.grouped_products._THIN", 20)
    kind, (model_type, settings), router, options = LAYERS[layer]
    torch.manual_seed(0)
    theirs = kind(AutoConfig.for_model(model_type, **SIZES | settings))
    for tensor in theirs.state_dict().values():
        tensor.normal_(std=0.3)
    router = RouterSpec(num_experts=COUNT, top_k=3, **router)
    ours = MoESpec(hidden_size=HIDDEN, intermediate_size=WIDTH, router=router, **options).build()
    ours.load_state_dict(theirs.state_dict())

    def results(module, forward):
        x = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(1), requires_grad=True)
        for _ in range(2):  # the second pass adds to the gradients in place
            (y := forward(x)).square().sum().backward()
        return {"output": y.detach(), "input": x.grad} | {name: p.grad for name, p in module.named_parameters()}

    expected = results(theirs, lambda x: theirs(x[None])[0].view(tokens, HIDDEN))
    assert_same_tensors(results(ours, lambda x: ours(x, Inputs())), expected, 1e-5, layer)


@pytest.mark.parametrize("family", ["qwen3-moe", "granitemoe", "mixtral"])
def test_fused_files_load_and_export_as_they_are(family, tmp_path):
    published = zoo.make(tmp_path / "published", *zoo.NATIVE[family])
    zoo.load(published).save_pretrained(fused := tmp_path / "fused", save_original_format=False)
    assert zoo.stored_tensors(fused).keys() != zoo.stored_tensors(published).keys()
    zoo.train_and_export(fused, "", [], tmp_path / "export")
    torch.testing.assert_close(zoo.stored_tensors(tmp_path / "export"), zoo.stored_tensors(fused), rtol=0, atol=0)


@pytest.mark.parametrize("expert", [0, 3])
def test_a_missing_expert_is_named(expert, tmp_path):
    name = f"model.layers.1.block_sparse_moe.experts.{expert}.w1.weight"
    broken = zoo.with_tensors(zoo.make(tmp_path / "whole", *zoo.NATIVE["mixtral"]), tmp_path / "broken", {name: None})
    with pytest.raises(UserError, match=f"lacks {name}"):
        zoo.our_logits(broken, torch.arange(3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_experts_per_tok": 12}, "to 12 experts, and has 11"), ({"num_local_experts": 4}, "different numbers")],
)
def test_a_config_that_contradicts_itself_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        architecture_of({"model_type": "qwen3_moe"} | zoo.NATIVE["qwen3-moe"][1] | changes, "config.json")
