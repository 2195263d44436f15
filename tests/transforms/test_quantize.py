"""The quantize recipe: its output loads again, and computes what QAT trained."""

import json

import pytest
import torch

from tests.run.harness import Job, contents, transformers_loss, weights
from tests.support.command import tune
from tests.support.tiers import slow
from tests.transforms.oracles import linears, load, rounded
from tuner.cli.main import main
from tuner.errors import UserError


@pytest.fixture
def job(models, chats, tmp_path):
    return Job(models("untied"), chats, tmp_path / "out").plus("max_steps=2", "qat.group_size=16")


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [("export_shard_gib=0.0001", 1e-5), ("lora.rank=4 qat.weight_bits=8", 1e-5), ("qat.int8_activations=true", 1e-4)],
)
def test_transformers_gets_the_loss_that_training_saw(settings, tolerance, job, held_out):
    job = job.plus(*settings.split(), f"dataset_val.path={held_out}", "run_val_every_n_steps=2", "save_best=false")
    job.train()
    job.train(recipe="quantize")
    trained, folder = job.column("val_loss")[-1], job.out / "quantized"
    assert transformers_loss(folder, held_out) == pytest.approx(trained, rel=tolerance)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard" in settings)
    assert {path.stat().st_mode for path in folder.iterdir()} == {(job.out / "config.yaml").stat().st_mode}

    before = contents(folder)
    job.attempt(recipe="quantize").ended(UserError, "already exists")
    assert contents(folder) == before


@pytest.mark.parametrize("process", ["this one", *slow("its own")])
def test_any_model_can_be_quantised_and_read_by_tune_again(process, models, chats, tmp_path):
    words = ["run", "quantize", f"model.path={models('tied')}", f"output_dir={tmp_path}", "qat.group_size=8"]
    assert (main(words) if process == "this one" else tune(*words).returncode) == 0
    folder = tmp_path / "quantized"
    originals = linears(load(models("tied")))
    for name, linear in linears(load(folder)).items():
        assert torch.equal(linear.weight.dequantize(), rounded(originals[name].weight, 4, 8))
    assert weights(folder)["model.layers.0.mlp.up_proj._weight_qdata"].unique().tolist() == list(range(-8, 8))

    again = Job(folder, chats, tmp_path / "again").plus("global_batch_size=24", "optimizer.lr=0")
    again.train()
    assert again.column("loss") == [pytest.approx(transformers_loss(folder, chats), rel=1e-5)]
    assert "quantization_config" not in json.loads((again.out / "final" / "config.json").read_text())


def test_what_would_give_another_model_is_refused(job, chats, tmp_path):
    job.stop_after(1)
    job.attempt(recipe="quantize").ended(UserError, "final yet", "Finish the run")
    other = job.at(tmp_path / "other")
    other.train("qat.int8_activations=true", recipe="quantize")
    Job(other.out / "quantized", chats, tmp_path / "third").attempt().ended(UserError, "quantised weights")


def test_groups_of_one_are_refused(tiny_model, chats, tmp_path):
    job = Job(tiny_model, chats, tmp_path / "out").plus("qat.group_size=16")
    job.attempt(recipe="quantize").ended(UserError, "groups of one")
    assert not (job.out / "quantized").exists()
