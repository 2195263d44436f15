"""Whole runs of the recipe on models whose files differ from their parameters."""

import shutil

import pytest
import torch

from tests.models import zoo
from tests.run.harness import Job, assert_same_weights, transformers_loss
from tests.support.tiers import slow
from tuner.cli.main import main

SHORT = ("max_steps=2", "global_batch_size=2", "save_every_n_steps=1")


def test_a_vision_tower_is_exported_unchanged_by_the_run_and_from_its_checkpoint(chats, tmp_path, capsys):
    source = zoo.make(tmp_path / "model", *zoo.NATIVE["gemma3-vision"])
    (source / "preprocessor_config.json").write_text('{"size": 8}')
    job = Job(source, chats, tmp_path / "out")
    job.train(*SHORT, "export_dtype=bf16")
    before, after = zoo.stored_tensors(source), zoo.stored_tensors(job.out / "final")
    assert after.keys() == before.keys()
    for name, tensor in after.items():
        assert tensor.dtype == torch.bfloat16 if "language_model" in name else torch.equal(tensor, before[name])
    zoo.load(job.out / "final")

    assert main(["export", str(job.checkpoint(2)), str(tmp_path / "again")]) == 0
    assert_same_weights(tmp_path / "again", job.out / "final")
    assert (tmp_path / "again/preprocessor_config.json").read_text() == '{"size": 8}'

    moved = source.rename(tmp_path / "moved")
    assert main(["export", str(job.checkpoint(2)), str(tmp_path / "refused")]) == 2
    assert f"needs the untrained tensors of {source}" in capsys.readouterr().err
    zoo.with_tensors(moved, source, {next(iter(before)): None})
    assert main(["export", str(job.checkpoint(2)), str(tmp_path / "refused")]) == 2
    assert "its weights have changed" in capsys.readouterr().err
    assert not (tmp_path / "refused").exists()


def test_a_fallback_model_with_dropout_resumes_exactly_and_exports(chats, tmp_path):
    source = zoo.make(tmp_path / "model", "gpt2", zoo.GPT2)
    whole, stopped = (
        Job(source, chats, tmp_path / name).plus(*SHORT, f"dataset_val.path={tmp_path / 'val.jsonl'}") for name in "ab"
    )
    (tmp_path / "val.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bc"}]}\n'
    )
    whole.train()
    stopped.stop_after(1)
    stopped.train()
    assert_same_weights(stopped.out / "final", whole.out / "final")
    loss = transformers_loss(whole.out / "final", tmp_path / "val.jsonl")
    assert whole.column("val_loss")[-1] == pytest.approx(loss, rel=1e-5)

    shutil.rmtree(source)  # with nothing untrained in it, a checkpoint is enough
    assert main(["export", str(whole.checkpoint(2)), str(tmp_path / "again")]) == 0
    assert_same_weights(tmp_path / "again", whole.out / "final")


@pytest.mark.parametrize("name", ["gpt2", "gemma4-vision", *slow("gemma3-vision", "phi3")])
def test_peft_loads_the_adapter_onto_the_source_and_gives_the_merged_logits(name, chats, tmp_path):
    import peft

    source, tokens = zoo.make(tmp_path / "model", *(zoo.NATIVE | zoo.FALLBACK)[name]), torch.arange(20)
    job = Job(source, chats, tmp_path / "out")
    job.train("max_steps=2", "global_batch_size=2", "lora.rank=2", "optimizer.lr=0.02")
    merged = zoo.their_logits(job.out / "final", tokens)
    assert (merged - zoo.their_logits(source, tokens)).abs().max() > 0.01
    adapted = peft.PeftModel.from_pretrained(zoo.load(source), job.out / "final/adapter")
    torch.testing.assert_close(adapted(input_ids=tokens[None]).logits[0, :-1], merged, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3.5", *slow("olmoe")])
def test_peft_finds_the_base_of_a_text_models_adapter(name, chats, tmp_path):
    import peft

    source, tokens = zoo.make(tmp_path / "model", *(zoo.NATIVE | zoo.FALLBACK)[name]), torch.arange(20)
    job = Job(source, chats, tmp_path / "out")
    job.train("max_steps=1", "global_batch_size=1", "lora.rank=2", "optimizer.lr=0.02", "lr_scheduler.warmup_steps=0")
    merged = zoo.their_logits(job.out / "final", tokens)
    assert (merged - zoo.their_logits(source, tokens)).abs().max() > 0.01
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(job.out / "final/adapter")
    torch.testing.assert_close(adapted(input_ids=tokens[None]).logits[0, :-1], merged, atol=1e-4, rtol=0)


def test_lora_holds_the_added_rows_of_both_of_gemma_4s_embeddings(chats, tmp_path):
    import peft

    source, tokens = zoo.make(tmp_path / "model", *zoo.NATIVE["gemma4-vision"]), torch.tensor([1, 264, 263, 259, 2])
    data = tmp_path / "chats.jsonl"
    data.write_text(chats.read_text().replace("1", "<a>").replace("2", "<f>"))
    job = Job(source, data, tmp_path / "out")
    job.train(*SHORT, "lora.rank=2", "optimizer.lr=0.02", "tokenizer.add_tokens=[<a>,<b>,<c>,<d>,<e>,<f>]")
    assert main(["export", str(job.checkpoint(2)), str(tmp_path / "again")]) == 0
    assert_same_weights(tmp_path / "again", job.out / "final")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(job.out / "final/adapter")
    merged = zoo.their_logits(job.out / "final", tokens)
    torch.testing.assert_close(adapted(input_ids=tokens[None]).logits[0, :-1], merged, atol=1e-4, rtol=0)
