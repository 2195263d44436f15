"""What is particular to Qwen3.5's recurrent layers. test_families.py has what every family is held to."""

import json
from functools import cache

import pytest
import torch

from tests.evaluation.answering import our_tokens, their_tokens
from tests.models import zoo
from tests.run.harness import Job, assert_same_weights, tune_export
from tests.support.layouts import settings_of
from tests.support.parity import (
    assert_close,
    assert_same_training,
    make_steps,
    micro_batches,
    on_layout,
    our_training,
    plain_training,
    with_engine,
)
from tests.support.prefixes import branching_steps
from tests.support.ranks import start_fork_server
from tests.support.tiers import slow
from tuner.cli.main import main
from tuner.errors import UserError
from tuner.models.families import architecture_of

BRANCHING = branching_steps()
LONG = make_steps(sizes=(2,), longest=140, seed=3)  # a row takes up to three chunks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return zoo.folders_of(zoo.NATIVE, tmp_path_factory)


@pytest.fixture(scope="module")
def oracle(folder):
    def train(name, steps):
        trained = plain_training(folder(name), {"branching": BRANCHING, "long": LONG}[steps], change=zoo.text_only)
        return zoo.in_our_names(trained, folder(name))

    return cache(train)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("one", "qwen3.5"),
        ("tp2 sp cp2 ac", "qwen3.5"),
        *slow(("cp2 fsdp2 ep2", "qwen3.5-moe")),
        *slow(("tp4", "qwen3.5"), ("cp4", "qwen3.5"), ("cp2 fsdp2 offload", "qwen3.5"), ("tp2 cp2", "qwen3.5-vision")),
        *slow(("tp2 sp cp2 ac", "qwen3.5-moe"), ("tp2 sp cp2 ac", "olmo3"), ("tp4", "olmo3")),
        *slow(("tp2 sp cp2 ac", "smollm3"), ("tp2 sp cp2 ac", "ministral3-vision")),
    ],
)
def test_rows_that_share_prefixes(layout, name, folder, oracle):
    """On 4 ranks, one has no head."""
    ours = on_layout(layout, our_training, folder(name), settings_of(layout), BRANCHING, None, 7)
    assert_same_training(ours, oracle(name, "branching"))


@pytest.mark.parametrize("settings", ["", *slow("compile=true")])
def test_rows_of_several_chunks(settings, folder, oracle):
    assert_same_training(our_training(folder("qwen3.5"), settings, LONG), oracle("qwen3.5", "long"))


def _dtypes_in_a_pass(folder, settings):
    def run(engine):
        seen, layer = [], engine.stages[0].model.layers[0].linear_attn
        layer.register_forward_hook(lambda *_: seen.append((layer.A_log.dtype, layer.in_proj_a.weight.dtype)))
        engine.begin_step(1, 1)
        engine.forward_backward(micro_batches(BRANCHING[0][:2], engine.mesh))
        return seen[0]

    return with_engine(folder, settings, run)


@pytest.mark.parametrize(
    ("layout", "dtype"), [("one", "bf16"), ("fsdp2", "mixed"), *slow(("one", "mixed"), ("cp2", "bf16"))]
)
def test_lower_precision_keeps_the_decay_rates_in_fp32(layout, dtype, folder, oracle):
    model, settings = folder("qwen3.5"), f"{settings_of(layout)} dtype={dtype}"
    assert on_layout(layout, _dtypes_in_a_pass, model, settings) == (torch.float32, torch.bfloat16)
    ours = on_layout(layout, our_training, model, settings, LONG)
    assert_close(ours, oracle("qwen3.5", "long"), similarity=0.98)


@pytest.mark.parametrize("method", ["epochs=1", "lora.rank=2"])
def test_a_bf16_export_keeps_fp32_rates_and_the_untrained_prediction_layer(method, folder, chats, tmp_path):
    extra = {"mtp.fc.weight": torch.randn(4, 8)}
    source = zoo.with_tensors(folder("qwen3.5"), tmp_path / "model", extra)
    job = Job(source, chats, tmp_path / "out").plus("max_steps=1", "global_batch_size=1", "save_at_end=true")
    job.train(method, "dtype=bf16", "export_dtype=bf16")
    exported = zoo.stored_tensors(job.out / "final")
    assert torch.equal(exported["mtp.fc.weight"], extra["mtp.fc.weight"])
    unrounded = {name for name, tensor in exported.items() if tensor.dtype == torch.float32}
    assert unrounded == {name for name in exported if name.endswith("A_log")} | extra.keys()
    assert all(not torch.equal(exported[name], exported[name].bfloat16().float()) for name in unrounded)
    assert_same_weights(tune_export(job.checkpoint(1), tmp_path / "again"), job.out / "final")


def test_experts_are_read_and_exported_fused_as_published(folder, tmp_path):
    apart, fused, tokens = folder("qwen3.5-moe-vision"), tmp_path / "fused", torch.arange(20)
    zoo.load(apart).save_pretrained(fused, save_original_format=False)
    assert any(name.endswith("experts.0.up_proj.weight") for name in zoo.stored_tensors(apart))
    assert any(name.endswith("experts.gate_up_proj") for name in zoo.stored_tensors(fused))
    assert torch.equal(zoo.our_logits(fused, tokens), zoo.our_logits(apart, tokens))
    zoo.train_and_export(fused, "", [], tmp_path / "export")
    torch.testing.assert_close(zoo.stored_tensors(tmp_path / "export"), zoo.stored_tensors(fused), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["one", *slow("tp2 sp", "tp2 pp2")])
def test_a_refilled_slot_starts_from_the_shared_prefix_or_from_nothing(layout, folder):
    model, most = folder("qwen3.5"), [2, 7, 3, 5]
    settings = [*settings_of(layout).split(), "batch_size=2", "micro_batch_tokens=64"]
    for prefix in ([], [5, 6], list(range(70))):  # the last takes two passes, and two chunks
        prompts = [[*prefix, *range(first, first + length)] for first, length in [(90, 60), (20, 1), (40, 2), (60, 9)]]
        expected = [their_tokens(zoo.load(model), *each, [262]) for each in zip(prompts, most, strict=True)]
        assert on_layout(layout, our_tokens, model, prompts, most, [262], *settings) == expected


def test_layer_types_default_to_every_fourth_and_heads_must_divide():
    config = {key: value for key, value in zoo.QWEN35.items() if key != "layer_types"}
    config |= {"model_type": "qwen3_5_text", "num_hidden_layers": 5}
    kinds = [layer.mixer.module_name for layer in architecture_of(config, "m").layers]
    assert kinds == ["linear_attn", "linear_attn", "linear_attn", "self_attn", "linear_attn"]
    with pytest.raises(UserError, match="7 linear_num_value_heads, which its 3 linear_num_key_heads do not divide"):
        architecture_of(config | {"linear_num_value_heads": 7}, "m")


@pytest.mark.parametrize("method", ["lora.rank=2", *slow("epochs=1")])
def test_a_plan_traces_the_compiled_kernels(method, folder, capsys):
    model = [f"model.path={folder('qwen3.5')}", "dataset.path=unread.jsonl", "tokenizer.max_seq_len=256"]
    flags = ["--no-search", "--json", "--gpu-memory", "8GiB"]
    assert main(["plan", *flags, *model, "global_batch_size=1", "compile=true", method]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


@pytest.mark.parametrize("config", slow("qwen3_5_9b", "qwen3_5_35b_a3b_lora"))
def test_a_rehearsal_of_a_published_shape_passes(config, tmp_path, monkeypatch):
    start_fork_server()
    monkeypatch.chdir(tmp_path)
    assert main(["verify", "--nproc_per_node=4", "--config", config, "tensor_parallel_dim=2"]) == 0
