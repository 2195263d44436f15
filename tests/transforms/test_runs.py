"""Whole runs: what they save, how they resume, and what peft and transformers make of their exports."""

import json
import shutil
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.run.harness import Job, assert_same_weights, edited_recipe, transformers_loss, tune_export, weights
from tests.support.layouts import settings_of
from tests.support.tiers import quick_of
from tests.transforms.oracles import assert_same_logits, dequantise_base, load, logits, with_adapter
from tuner.checkpoint.dcp_chunks import ChunkReader
from tuner.errors import UserError

METHODS = {
    "lora": ("tied", "lora.rank=4 lora.dropout=0.1 lora.tokens=[5,258]"),
    "dora": ("untied", "lora.rank=4 lora.use_dora=true lora.targets=[q_proj,layers.1.mlp.*] lora.tokens=[258]"),
    "qlora": ("untied", "lora.rank=4 lora.quantize_base=true"),
    "qat": ("tied", "qat.group_size=24"),
    "qat-lora": ("tied", "lora.rank=4 qat.group_size=24"),
}
ADAPTED = [name for name in METHODS if name != "qat"]
RANKS = {"tp2 fsdp2": 4, "pp2": 2}
QUICK = [*product(["pp2"], ["lora", "qlora", "qat"]), ("tp2 fsdp2", "dora")]
SHORT = ("max_steps=3", "optimizer.lr=1e-2")


def cases(methods):
    every = list(product(RANKS, methods))
    return quick_of(every, [case for case in every if case in QUICK])


@pytest.fixture(scope="module")
def runs(models, chats, tmp_path_factory):
    """For a layout and a method, an unbroken run and one that resumes from its second step."""

    def train(layout, method):
        root, (model, settings) = tmp_path_factory.mktemp("runs"), METHODS[method]
        whole = Job(models(model), chats, root / method).plus(*SHORT, *f"{settings} {settings_of(layout)}".split())
        resumed = whole.at(root / f"{method}-resumed").plus(f"resume_from_checkpoint={whole.checkpoint(2)}")
        jobs = whole.plus("save_every_n_steps=2", "save_at_end=true"), resumed
        for job in jobs:
            job.train(ranks=RANKS[layout])
        return jobs

    return cache(train)


@pytest.fixture
def job(models, chats, tmp_path):
    return Job(models("tied"), chats, tmp_path / "out").plus("max_steps=2", "optimizer.lr=1e-2", "lora.rank=4")


@pytest.mark.parametrize(("layout", "method"), cases(METHODS))
def test_a_resumed_run_is_the_unbroken_one(layout, method, runs):
    whole, resumed = runs(layout, method)
    assert resumed.column("loss") == whole.column("loss")
    assert_same_weights(resumed.out / "final", whole.out / "final")


@pytest.mark.parametrize(("layout", "method"), cases(ADAPTED))
def test_peft_loads_the_adapter_and_gives_the_merged_models_logits(layout, method, runs):
    whole, _ = runs(layout, method)
    base = dequantise_base(load(whole.model)) if method == "qlora" else load(whole.model)
    merged, before = load(whole.out / "final"), logits(base)
    assert_same_logits(merged, with_adapter(base, whole.out / "final" / "adapter"))
    assert (logits(merged) - before).abs().max() > 0.05


@pytest.mark.parametrize(("layout", "method"), cases(ADAPTED))
def test_a_checkpoint_holds_only_what_trains_and_exports_with_the_base(layout, method, runs, tmp_path):
    whole, _ = runs(layout, method)
    assert all(".adapter." in name for name in ChunkReader(whole.checkpoint(3)).tensors)
    exported = tune_export(whole.checkpoint(3), tmp_path / "export")
    assert_same_weights(exported, whole.out / "final")
    assert_same_weights(exported / "adapter", whole.out / "final" / "adapter")


def test_the_base_is_found_by_its_content(runs, models, tmp_path):
    whole, _ = runs("pp2", "qlora")
    with pytest.raises(UserError, match=r"weights have changed since\.\n.*--model"):
        tune_export(whole.checkpoint(3), tmp_path / "wrong", model=str(models("tied")))
    moved = shutil.copytree(whole.model, tmp_path / "moved")
    assert_same_weights(tune_export(whole.checkpoint(3), tmp_path / "export", model=str(moved)), whole.out / "final")


def test_the_export_is_the_model_that_was_validated_and_its_adapter_trains_further(job, held_out, tmp_path):
    method = ("lora.use_dora=true", "lora.quantize_base=true", "lora.tokens=[258]", "lora.alpha=3")
    job.train(*method, f"dataset_val.path={held_out}", "run_val_every_n_steps=2")
    loss = transformers_loss(job.out / "final", held_out)
    assert job.column("val_loss")[-1] == pytest.approx(loss, rel=1e-5)
    assert_same_weights(job.out / "best" / "adapter", job.out / "final" / "adapter")

    further = replace(job, data=held_out).at(tmp_path / "further").plus(f"lora.adapter={job.out}/final/adapter")
    further.train("global_batch_size=24", "max_steps=1")
    assert further.column("loss") == [pytest.approx(loss, rel=1e-5)]


def test_under_mixed_precision_the_merge_starts_from_the_bf16_weights(job, tmp_path):
    job.train("dtype=mixed", "export_dtype=fp32", "save_at_end=true", "max_steps=1")
    assert_same_logits(load(job.out / "final"), with_adapter(round_to_bf16(load(job.model)), job.out / "final/adapter"))
    assert_same_weights(tune_export(job.checkpoint(1), tmp_path / "export"), job.out / "final")


def round_to_bf16(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def test_an_adapter_alone_needs_little_disk_and_can_be_merged_later(job, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=(job.model / "model.safetensors").stat().st_size)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        job.attempt("save_at_end=true").ended(UserError, "This run needs")
        job.train("save_at_end=true", "save_adapter_weights_only=true")
    assert not list((job.out / "final").glob("*.safetensors*"))
    merged = load(tune_export(job.checkpoint(2), tmp_path / "export"))
    assert_same_logits(merged, with_adapter(load(job.model), job.out / "final" / "adapter"))


@pytest.mark.parametrize("model", ["tied", "untied"])
def test_added_and_untrained_tokens_train_and_ship_in_the_adapter(model, models, chats, tmp_path):
    from peft import AutoPeftModelForCausalLM

    base = shutil.copytree(models(model), tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    table = tensors["model.embed_tokens.weight" if model == "tied" else "lm_head.weight"]
    table[256], table[258] = 0, table[260] + 1e-4  # only <|im_end|> is in the data
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    data = tmp_path / "chats.jsonl"
    data.write_text(chats.read_text().replace("1", "<a>").replace("2", "<f>"))
    job = Job(base, data, tmp_path / "out").plus("max_steps=2", "lora.rank=4", "save_at_end=true")
    assert "<|im_end|>" in job.train("tokenizer.add_tokens=[<a>,<b>,<c>,<d>,<e>,<f>]").log

    final = job.out / "final"
    indices = json.loads((final / "adapter" / "adapter_config.json").read_text())["trainable_token_indices"]
    assert list(indices.values()) == [list(range(258, 265))] * (1 if model == "tied" else 2)
    moved = (weights(final)["model.embed_tokens.weight"][:263] != tensors["model.embed_tokens.weight"]).any(1)
    assert {258, 259} <= set(moved.nonzero().flatten().tolist()) <= set(range(258, 263))
    assert_same_logits(load(final), AutoPeftModelForCausalLM.from_pretrained(final / "adapter"), vocab_size=265)
    assert_same_weights(tune_export(job.checkpoint(2), tmp_path / "export"), final)


def test_another_adapter_is_another_training(job, tmp_path):
    earlier = job.at(tmp_path / "earlier")
    earlier.train()
    first = earlier.out / "final" / "adapter"
    other = shutil.copytree(first, tmp_path / "other")
    tensors = load_file(other / "adapter_model.safetensors")
    save_file({name: tensor * 2 for name, tensor in tensors.items()}, other / "adapter_model.safetensors")
    job.stop_after(1, f"lora.adapter={first}")
    job.attempt(f"lora.adapter={other}").ended(UserError, "not the adapter that it started from")
    job.train(f"lora.adapter={shutil.copytree(first, tmp_path / 'moved')}")


def test_a_recipe_that_trains_more_gets_no_adapter(job, tmp_path):
    line = "        stages = tuner.split_pipeline("
    recipe = edited_recipe(tmp_path / "more.py", (line, f"        model.model.norm.requires_grad_()\n{line}"))
    job.attempt("save_adapter_weights_only=true", recipe=recipe).ended(UserError, "model.norm.weight")
    assert "merged weights only" in job.train("save_at_end=true", recipe=recipe).log
    assert not (job.out / "final" / "adapter").exists()
    assert not torch.equal(*(weights(folder)["model.norm.weight"] for folder in (job.model, job.out / "final")))
    assert_same_weights(tune_export(job.checkpoint(2), tmp_path / "export"), job.out / "final")
