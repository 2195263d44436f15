"""Models that are published in FP8 or MXFP4. The oracle is transformers' own dequantisation."""

import json
import shutil
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models import zoo
from tests.run.harness import Job, assert_same_weights, tune_export
from tests.support.tiers import slow
from tuner.checkpoint.dequantization import TensorHeader, quantized_tensors
from tuner.core.architecture import Quantization
from tuner.errors import UserError

TOKENS = torch.arange(20)
BLOCK = (16, 32)  # which divides few of the sizes
MTP = "model.layers.2.eh_proj.weight"  # as DeepSeek's layer 61
TYPES = {torch.float8_e4m3fn: "F8_E4M3", torch.float32: "F32", torch.uint8: "U8"}


def to_fp8(weight, block):
    """Codes, scales that differ enough to show a wrong one, and the floats that transformers makes of them."""
    grid = [-(-size // each) for size, each in zip(weight.shape[-2:], block or weight.shape[-2:], strict=True)]
    scales = (torch.rand(*weight.shape[:-2], *grid) + 0.5) / 100 if block else torch.rand(()) / 100 + 0.005
    codes = (weight * 100).to(torch.float8_e4m3fn)
    # transformers takes only whole blocks.
    rows, columns = weight.shape[-2:]
    padding = (0, -columns % block[1], 0, -rows % block[0]) if block else (0, 0)
    padded = torch.nn.functional.pad(codes.float(), padding).to(codes.dtype)
    return codes, scales, Fp8Dequantize(None)._dequantize_one(padded, scales)[..., :rows, :columns].contiguous()


def in_fp8(tensors, block):
    stored, floats = {}, {}
    for name, weight in tensors.items():
        if "_proj" in name and weight.ndim > 1:
            stored[name], stored[f"{name}_scale_inv"], floats[name] = to_fp8(weight, block)
            if block is None:
                stored[name.replace(".weight", ".activation_scale")] = torch.ones(())
    return stored, floats, {"quant_method": "fp8", "weight_block_size": block}


def in_mxfp4(tensors):
    stored, floats = {}, {}
    for name, weight in tensors.items():
        if weight.ndim == 3:
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            stored |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales).float()
    return stored, floats, {"quant_method": "mxfp4"}


FORMS = {
    "fp8 blocks": ("deepseek-v3", {}, lambda tensors: in_fp8(tensors | {MTP: torch.randn(48, 96)}, BLOCK)),
    "fp8 tensors": ("ministral3-vision", {}, lambda tensors: in_fp8(tensors, None)),
    "fp8 stacks": ("gemma4-moe", {}, lambda tensors: in_fp8(tensors, BLOCK)),
    "fp8 through transformers": ("olmoe", {}, lambda tensors: in_fp8(tensors, BLOCK)),
    "mxfp4": ("gpt-oss", {"hidden_size": 96, "intermediate_size": 32}, in_mxfp4),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model in one of the forms, and the same model in floats."""

    def make(form):
        (family, changes, quantize), root = FORMS[form], tmp_path_factory.mktemp("quantized")
        start = zoo.make(root / "start", *(zoo.NATIVE | zoo.FALLBACK)[family], **changes)
        stored, floats, section = quantize(zoo.stored_tensors(start))
        quantized = zoo.edit_config(zoo.with_tensors(start, root / "quantized", stored), quantization_config=section)
        return quantized, zoo.with_tensors(start, root / "floats", floats)

    return cache(make)


def without_mtp(folder, tmp_path):
    """transformers skips that layer only under its published number."""
    return zoo.with_tensors(folder, tmp_path / f"{folder.name}_without_mtp", {MTP: None})


@given(st.lists(st.integers(1, 3), max_size=1), st.integers(1, 300), st.integers(1, 300))
def test_blocks_of_128_with_short_ones_at_the_edges(stack, rows, columns):
    torch.manual_seed(0)
    codes, scales, expected = to_fp8(torch.randn(*stack, rows, columns), (128, 128))
    stored = {"w": codes, "w_scale_inv": scales}
    headers = {name: TensorHeader(None, tuple(each.shape), TYPES[each.dtype]) for name, each in stored.items()}
    found = quantized_tensors(headers, Quantization("fp8", (128, 128)))["w"]
    assert torch.equal(found.decode(*map(stored.get, found.parts)), expected)


@pytest.mark.parametrize("form", FORMS)
def test_every_tensor_is_read_and_exported_as_the_floats_that_it_stands_for(form, models, tmp_path):
    quantized, floats = models(form)
    zoo.train_and_export(quantized, "", [], tmp_path / "export")
    torch.testing.assert_close(zoo.stored_tensors(tmp_path / "export"), zoo.stored_tensors(floats), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["fp8 tensors", "mxfp4"])
def test_logits_are_those_of_transformers_on_the_same_files(form, models):
    import transformers

    quantized = models(form)[0]
    kind = transformers.Mxfp4Config if form == "mxfp4" else transformers.FineGrainedFP8Config
    auto = zoo.auto_class(transformers.AutoConfig.from_pretrained(quantized))
    theirs = auto.from_pretrained(quantized, quantization_config=kind(dequantize=True), dtype=torch.float32).float()
    torch.testing.assert_close(
        zoo.our_logits(quantized, TOKENS), theirs(TOKENS[None]).logits[0, :-1], atol=2e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("form", "method"),
    [
        ("fp8 blocks", "lora.rank=2"),
        ("mxfp4", "lora.rank=2 lora.quantize_base=true"),
        ("fp8 tensors", "epochs=1"),
        *slow(("fp8 blocks", "epochs=1"), ("mxfp4", "epochs=1"), ("mxfp4", "lora.rank=2 dtype=bf16")),
        *slow(("fp8 blocks", "lora.rank=2 dtype=bf16")),
    ],
)
def test_a_run_trains_as_on_the_floats_and_exports_bf16(form, method, models, chats, tmp_path):
    quantized, floats = models(form)
    settings = ("max_steps=2", "global_batch_size=1", "save_at_end=true", "optimizer.lr=0.02", *method.split())
    job, expected = (Job(model, chats, tmp_path / model.name).plus(*settings) for model in (quantized, floats))
    job.train()
    expected.train("export_dtype=bf16")
    assert job.column("loss") == expected.column("loss")

    exported, wanted = (zoo.stored_tensors(each.out / "final") for each in (job, expected))
    dequantized = [name for name, tensor in wanted.items() if "_proj" in name and tensor.ndim > 1]
    wanted |= {name: wanted[name].bfloat16() for name in dequantized}  # the untrained ones too
    torch.testing.assert_close(exported, wanted, rtol=0, atol=0)
    assert "quant" not in (job.out / "final/config.json").read_text() and job.summary()["export_dtype"] == "bf16"
    assert_same_weights(tune_export(job.checkpoint(2), tmp_path / "again"), job.out / "final")
    before, after = (zoo.their_logits(without_mtp(each, tmp_path), TOKENS) for each in (floats, job.out / "final"))
    assert (before - after).abs().max() > 0.1


def test_qlora_in_bf16_merges_into_the_same_base_from_a_checkpoint(models, chats, tmp_path):
    job = Job(models("fp8 stacks")[0], chats, tmp_path / "out")
    job.train("max_steps=1", "global_batch_size=1", "save_at_end=true", "dtype=bf16", "lora.quantize_base=true")
    assert_same_weights(tune_export(job.checkpoint(1), tmp_path / "again"), job.out / "final")


def test_a_section_inside_text_config_counts_and_is_not_exported(models, tmp_path):
    quantized, floats = models("fp8 tensors")
    config = json.loads((quantized / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (shutil.copytree(quantized, tmp_path / "model") / "config.json").write_text(json.dumps(config))
    zoo.train_and_export(tmp_path / "model", "", [], tmp_path / "export")
    assert torch.equal(zoo.their_logits(tmp_path / "export", TOKENS), zoo.their_logits(floats, TOKENS))


O_PROJ, DOWN = "model.layers.0.self_attn.o_proj.weight", "model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("form", "tensors", "section", "message"),
    [
        ("fp8 blocks", {f"{O_PROJ}_scale_inv": None}, {}, f"has no {O_PROJ}_scale_inv"),
        ("fp8 blocks", {}, {"weight_block_size": [128, 128]}, r"weight_block_size makes it \[1, 1\]"),
        ("fp8 blocks", {}, {"weight_block_size": [0, 128]}, "needs two sizes for weight_block_size"),
        ("fp8 blocks", {}, {"quant_method": "compressed-tensors"}, "of the kind 'compressed-tensors'"),
        ("mxfp4", {f"{DOWN}_scales": None}, {}, f"has no {DOWN}_scales"),
        ("mxfp4", {f"{DOWN}_scales": torch.ones(5, 96, 1)}, {}, "not MXFP4's"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(form, tensors, section, message, models, tmp_path):
    broken = zoo.with_tensors(models(form)[0], tmp_path, tensors)
    given = json.loads((broken / "config.json").read_text())["quantization_config"]
    with pytest.raises(UserError, match=message):
        zoo.our_logits(zoo.edit_config(broken, quantization_config=given | section), TOKENS)
