"""LoRA and QLoRA on experts and routers, against peft, and what rounding leaves of them."""

import json
import re
from itertools import product

import pytest
import torch
from safetensors.torch import save_file

from tests.models import zoo
from tests.run.harness import Job, assert_same_weights, transformers_loss, tune_export, weights
from tests.support.parity import assert_same_tensors, make_steps, our_training, our_training_on, with_engine
from tests.support.tiers import slow
from tests.support.tiny import make_chats
from tests.transforms.oracles import assert_same_logits, make_adapter, nf4, their_training, with_adapter
from tuner.errors import UserError

STEPS = make_steps(sizes=(3, 1))
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# peft's settings. Its `all-linear` adapts the router too, and doubles the rank of gate_up_proj.
ADAPTERS = {
    "all-linear": ("qwen3-moe", {}),
    "stacks": ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "one stack": ("mixtral", {"target_modules": [], "target_parameters": STACKS[:1]}),
}


def in_pefts_form(gradients):
    """Ours, laid out by indexing alone: expert e has rows e x rank + r of A, and columns r x experts + e of B."""
    found = {}
    for name, gradient in gradients.items():
        if match := re.fullmatch(r"(.*experts)\.adapter\.(\w+)\.([ab])", name):
            module, stack, factor = match.groups()
            if stack == "gate_up_proj" and f"{module}.adapter.down_proj.a" in gradients:
                module += ".base_layer"
            name = f"{module}.adapter.{factor}"
            if factor == "a":
                gradient = torch.cat(list(gradient))
            else:
                gradient = torch.stack([each[:, r] for r in range(gradient.shape[2]) for each in gradient], dim=1)
        found[name] = gradient
    return found


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("all-linear", "one"),
        ("one stack", "one"),
        ("stacks", "tp2 fsdp2 ep4 ac"),
        *slow(("all-linear", "cp2 fsdp2 ep2")),
    ],
)
def test_an_adapter_of_pefts_trains_on_with_pefts_gradients(kind, layout, folder, tmp_path):
    family, settings = ADAPTERS[kind]
    adapter = make_adapter(folder(family), tmp_path, **settings)
    ours = our_training_on(layout, folder(family), STEPS, f"lora.adapter={adapter} lora.tokens=[]")
    for found, wanted in zip(ours.steps, their_training(folder(family), STEPS, adapter).steps, strict=True):
        assert found.loss == pytest.approx(wanted.loss, rel=1e-5)
        assert_same_tensors(in_pefts_form(found.gradients), wanted.gradients, 1e-4, "gradient")


def test_the_grouped_kernel_gives_the_same_with_a_rank_that_it_must_pad(folder, monkeypatch):
    in_turn = our_training(folder("mixtral"), "lora.rank=3", STEPS)
    for module in ("grouped_products", "routed_mlp"):
        monkeypatch.setattr(f"tuner.core.ops.{module}.has_grouped_kernel", lambda _: True)
    grouped = our_training(folder("mixtral"), "lora.rank=3", STEPS)
    assert_same_tensors(grouped.steps[-1].gradients, in_turn.steps[-1].gradients, 1e-4, "gradient")


@pytest.fixture
def one_step(chats, tmp_path):
    settings = "max_steps=1", "global_batch_size=2", "save_at_end=true", "optimizer.lr=0.03", "save_best=false"
    return lambda model: Job(model, chats, tmp_path / "out").plus(*settings)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3-moe", "all-linear"),
        ("granitemoe", "experts,router"),
        ("gpt-oss", "all-linear"),
        *slow(("mixtral", "down_proj,gate"), ("gemma4-moe", "experts,proj"), ("gpt-oss", "experts,router")),
        *slow(*product(["deepseek-v3", "gemma4-moe", "glm4-moe", "glm4-moe-lite"], ["all-linear"])),
    ],
)
def test_peft_loads_our_adapter(family, targets, folder, one_step, tmp_path):
    job = one_step(folder(family))
    job.train("lora.rank=3", f"lora.targets=[{targets}]")
    final = job.out / "final"
    assert_same_logits(zoo.load(final), with_adapter(zoo.load(job.model), final / "adapter"))
    assert_same_weights(tune_export(job.checkpoint(1), tmp_path / "export"), final)
    factors = weights(final / "adapter")
    assert all(tensor.any() for tensor in factors.values()) and any(".experts." in name for name in factors)
    assert any(re.search(r"\.(gate|router)\.", name) for name in factors) == (targets != "all-linear")


def test_a_doubled_rank_goes_back_to_peft(folder, one_step, tmp_path):
    job = one_step(folder("mixtral"))
    job.train(f"lora.adapter={make_adapter(job.model, tmp_path / 'theirs')}")
    final = job.out / "final"
    assert set(json.loads((final / "adapter" / "adapter_config.json").read_text())["rank_pattern"].values()) == {8}
    assert_same_logits(zoo.load(final), with_adapter(zoo.load(job.model), final / "adapter"))


def test_qlora_rounds_the_experts_and_not_the_router(folder, one_step, tmp_path):
    held_out = make_chats(tmp_path / "held_out.jsonl", 3, seed=1)
    job = one_step(folder("mixtral"))
    job.train("lora.quantize_base=true", "lora.targets=[gate_up_proj]", f"dataset_val.path={held_out}")
    final = job.out / "final"
    assert job.summary()["scores"]["val_loss"] == pytest.approx(transformers_loss(final, held_out), rel=1e-5)
    assert_same_weights(tune_export(job.checkpoint(1), tmp_path / "export"), final)
    before, after = (zoo.load(each).model.layers[0].mlp for each in (job.model, final))
    torch.testing.assert_close(after.experts.down_proj, nf4(before.experts.down_proj, 8), rtol=1e-3, atol=0)
    assert torch.equal(after.gate.weight, before.gate.weight)


@pytest.mark.slow
def test_qlora_under_expert_parallelism(folder):
    settings = "lora.rank=2 lora.quantize_base=true"
    ours, alone = (our_training_on(each, folder("granitemoe"), STEPS, settings) for each in ("fsdp4 ep2", "one"))
    assert_same_tensors(ours.steps[-1].gradients, alone.steps[-1].gradients, 1e-4, "gradient")


@pytest.mark.parametrize("setting", ["dropout=0.1", "use_dora=true"])
def test_what_peft_lacks_for_experts_leaves_them_out_or_is_refused(setting, folder, caplog):
    names = with_engine(folder("mixtral"), f"lora.{setting}", lambda engine: list(engine.stages.specs))
    assert {name.split(".")[3] for name in names if ".adapter." in name} == {"self_attn"}
    assert "so they stay frozen" in caplog.text
    with pytest.raises(UserError, match=r"Remove experts from lora\.targets"):
        our_training(folder("mixtral"), f"lora.{setting} lora.targets=[q_proj,experts]", STEPS)


def test_a_frozen_router_takes_no_adapter(folder):
    with pytest.raises(UserError, match=r"moe\.freeze_router is on"):
        our_training(folder("mixtral"), "lora.targets=[gate] moe.freeze_router=true", STEPS)


def test_an_adapter_with_tensors_for_each_expert_is_refused(folder, tmp_path):
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    layer = "base_model.model.model.layers.0.mlp.experts.0.down_proj"
    factors = {f"{layer}.lora_A.weight": torch.ones(2, 16), f"{layer}.lora_B.weight": torch.ones(48, 2)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match="merge it with peft"):
        our_training(folder("qwen3-moe"), f"lora.adapter={tmp_path}", STEPS)


def test_quantize_says_that_it_leaves_the_experts_and_transformers_loads_the_rest(folder, one_step, caplog):
    job = one_step(folder("qwen3-moe"))
    job.train("qat.weight_bits=8", "qat.group_size=8", recipe="quantize")
    source, rounded = zoo.load(job.model), zoo.load(job.out / "quantized")
    sizes = {name: each.numel() for name, each in source.named_parameters() if each.ndim > 1}
    share = sum(size for name, size in sizes.items() if ".experts." in name) / sum(sizes.values())
    assert f"The routed experts, which are {share:.0%} of this model's weights, keep their precision" in caplog.text
    for name, tensor in source.named_parameters():
        if ".experts." in name:
            assert torch.equal(rounded.get_parameter(name), tensor)
    before, after = (each.model.layers[0].self_attn.q_proj.weight for each in (source, rounded))
    assert 0 < (after.dequantize() - before).abs().max() < before.abs().max() / 100
