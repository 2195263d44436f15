"""Models whose layers peft knows by other names or shapes: fused, beside a vision tower, or transformers' own."""

import pytest
import torch

from tests.models import zoo
from tests.run.harness import Job, assert_same_weights, tune_export
from tests.support.parity import assert_same_tensors, make_steps, our_training
from tests.support.tiers import slow
from tests.transforms.oracles import assert_same_logits, fused, load, make_adapter, their_training, with_adapter
from tuner.errors import UserError

STEPS = make_steps(sizes=(3,))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return zoo.folders_of(zoo.NATIVE | zoo.FALLBACK, tmp_path_factory)


@pytest.mark.parametrize("family", ["phi3", "gpt2", "cohere"])
def test_gradients_are_pefts(family, folders, tmp_path):
    options = {"use_dora": True, "fan_in_fan_out": family == "gpt2"}
    tokens = sorted({int(sequence.tokens[0]) for row in STEPS[0] for sequence in row.sequences})
    adapter = make_adapter(folders(family), tmp_path, trainable_token_indices=tokens, **options)
    (wanted,) = their_training(folders(family), STEPS, adapter).steps
    (found,) = our_training(folders(family), f"lora.adapter={adapter} lora.tokens=[]", STEPS).steps
    gradients = fused(found.gradients) if family == "phi3" else found.gradients
    gradients.pop("lm_head.adapter.rows", None)  # we train a token's row in an untied head too
    assert found.loss == pytest.approx(wanted.loss, rel=1e-5)
    assert_same_tensors(gradients, wanted.gradients, 1e-4, "gradient")


@pytest.mark.parametrize(
    "family", ["phi3", "qwen3.5-vision", "qwen3-moe", *slow("gpt2", "gemma3-vision", "gemma4-vision", "idefics3")]
)
def test_peft_loads_the_adapter(family, folders, chats, tmp_path):
    job = Job(folders(family), chats, tmp_path / "out").plus("max_steps=1", "global_batch_size=1", "save_at_end=true")
    targets = "[q_proj,down_proj]" if family == "phi3" else "[all-linear]"
    log = job.train("lora.rank=2", "lora.use_dora=true", "lora.tokens=[258]", f"lora.targets={targets}").log
    assert ("qkv_proj is one matrix" in log) == (family == "phi3")
    final = job.out / "final"
    assert_same_logits(zoo.load(final), with_adapter(zoo.load(job.model), final / "adapter"))  # config.json's class
    assert_same_weights(tune_export(job.checkpoint(1), tmp_path / "export"), final)


def test_an_adapter_of_the_text_only_class_loads_beside_a_vision_tower(folders, tmp_path):
    model = folders("qwen3.5-vision")
    token = int(STEPS[0][0].sequences[0].tokens[0])
    adapter = make_adapter(model, tmp_path, trainable_token_indices={"model.embed_tokens": [token]})
    assert b"language_model" not in (adapter / "adapter_model.safetensors").read_bytes()
    (wanted,) = their_training(model, STEPS, adapter).steps
    (found,) = our_training(model, f"lora.adapter={adapter} lora.tokens=[]", STEPS).steps
    assert found.loss == pytest.approx(wanted.loss, rel=1e-5)


def test_a_heads_bias_grows_alike_in_the_run_in_a_later_export_and_in_peft(folders, chats, tmp_path):
    from peft import AutoPeftModelForCausalLM

    job = Job(folders("phi2"), chats, tmp_path / "out").plus("max_steps=1", "global_batch_size=1", "save_at_end=true")
    job.train("lora.rank=2", "tokenizer.add_tokens=[<a>,<b>,<c>,<d>,<e>,<f>]")
    final = job.out / "final"
    assert_same_weights(tune_export(job.checkpoint(1), tmp_path / "export"), final)
    assert len(load(final).lm_head.bias) == 265
    assert_same_logits(load(final), AutoPeftModelForCausalLM.from_pretrained(final / "adapter"))


@pytest.mark.parametrize("family", ["phi3", "gpt2"])
def test_qlora_exports_what_it_trained(family, folders, chats, held_out, tmp_path):
    from tests.run.harness import transformers_loss

    job = Job(folders(family), chats, tmp_path / "out").plus("max_steps=1", "save_at_end=true", "save_best=false")
    job.train("lora.quantize_base=true", "lora.dropout=0.1", f"dataset_val.path={held_out}", "run_val_every_n_steps=1")
    assert job.column("val_loss") == [pytest.approx(transformers_loss(job.out / "final", held_out), rel=1e-5)]
    assert_same_weights(tune_export(job.checkpoint(1), tmp_path / "export"), job.out / "final")


def test_quantize_takes_fused_layers_and_refuses_those_that_transformers_would_not_load(folders, chats, tmp_path):
    Job(folders("phi3"), chats, tmp_path).train("qat.weight_bits=8", "qat.group_size=8", recipe="quantize")
    weights = (
        load(folder).model.layers[0].self_attn.qkv_proj.weight for folder in (tmp_path / "quantized", folders("phi3"))
    )
    torch.testing.assert_close(next(weights).dequantize(), next(weights), rtol=0, atol=2e-3)
    Job(folders("gpt2"), chats, tmp_path / "gpt2").attempt(recipe="quantize").ended(UserError, "TorchAoConfig")
