import json
import os
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.run.harness import assert_same_weights, contents, edited_recipe, transformers_loss, weights
from tests.support.tiny import make_model
from tuner.checkpoint.weight_writer import write_weight_files
from tuner.cli.main import main
from tuner.errors import RunError

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def read(folder, name):
    return json.loads((folder / name).read_text())


def test_the_export_is_the_trained_model_in_shards(job, held_out, tmp_path):
    source = make_model(
        tmp_path / "model",
        tie_word_embeddings=False,
        use_cache=False,
        eos_token_id=256,
        rope_parameters={**LLAMA3_ROPE, "rope_theta": 500.0},
    )
    before, job = contents(source), replace(job, model=source)
    settings = ["tensor_parallel_dim=2", "enable_activation_checkpointing=true", "export_shard_gib=0.00005"]
    job.train(*settings, "max_steps=2", f"dataset_val.path={held_out}", ranks=2)
    final = job.out / "final"
    assert contents(source) == before
    assert len(list(final.glob("model-*-of-*.safetensors"))) > 2
    assert {n: t.shape for n, t in weights(final).items()} == {n: t.shape for n, t in weights(source).items()}
    assert transformers_loss(final, held_out) == pytest.approx(job.lines()[-1]["val_loss"], rel=1e-5)
    model = load(final)
    assert model.config.use_cache and model.generation_config.use_cache is not False
    assert model.config.rope_parameters == {**LLAMA3_ROPE, "rope_theta": 500.0}
    config = read(final, "config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (500.0, LLAMA3_ROPE)  # all that transformers 4 reads
    assert GenerationConfig.from_pretrained(final).eos_token_id == [258, 256]  # the trained terminator first
    assert config["eos_token_id"] == 258
    text = AutoTokenizer.from_pretrained(final).apply_chat_template([{"role": "user", "content": "7"}], tokenize=False)
    assert text == "<|im_start|>user\n7<|im_end|>\n"


@pytest.mark.parametrize(
    ("setting", "dtype"),
    [("dtype=fp32", torch.float32), ("dtype=bf16", torch.bfloat16), ("export_dtype=fp16", torch.float16)],
)
def test_the_type_is_labelled_as_it_is(job, setting, dtype):
    job.train(setting, "max_steps=1")
    model, config = load(job.out / "final"), read(job.out / "final", "config.json")
    assert {tensor.dtype for tensor in weights(job.out / "final").values()} == {model.dtype} == {dtype}
    assert f"torch.{config['torch_dtype']}" == str(dtype)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_added_tokens_match_the_embedding(job):
    job.train("tokenizer.add_tokens=[<a>,<b>,<c>,<d>,<e>,<f>]", "max_steps=1")
    tokens = len(AutoTokenizer.from_pretrained(job.out / "final"))
    assert load(job.out / "final").get_input_embeddings().num_embeddings >= tokens == 265


def test_every_file_follows_the_umask(job):
    before = os.umask(0o027)
    try:
        job.train("max_steps=1")
    finally:
        os.umask(before)
    modes = {path: path.stat().st_mode & 0o777 for path in job.out.rglob("*") if path.name != ".lock"}
    assert modes == {path: 0o750 if path.is_dir() else 0o640 for path in modes}


def test_weights_that_overflow_the_type_are_not_exported(job):
    job = job.plus("optimizer.lr=1e5", "max_steps=1")
    job.attempt("export_dtype=fp16").ended(RunError, "overflows fp16")
    assert not list(job.out.glob("*final*"))


def test_weights_are_written_one_at_a_time(tmp_path):
    alive, most = weakref.WeakSet(), []

    def tensors():
        for index in range(8):
            tensor = torch.full((3, 5), float(index))
            alive.add(tensor)
            most.append(len(alive))
            yield f"w{index}", tensor

    write_weight_files(tmp_path, tensors(), [f"w{index}" for index in range(8)], shard_bytes=1e9)
    assert max(most) <= 3
    torch.testing.assert_close(weights(tmp_path), {f"w{i}": torch.full((3, 5), float(i)) for i in range(8)})


def test_tune_export_gives_the_runs_own_export(unbroken, tmp_path):
    assert main(["export", str(unbroken.checkpoint(6)), str(tmp_path / "new" / "model")]) == 0
    ours = {path.name: path.read_bytes() for path in (tmp_path / "new" / "model").iterdir()}
    assert ours == {p.name: p.read_bytes() for p in (unbroken.out / "final").iterdir() if p.name != "training.json"}
    assert main(["export", str(unbroken.checkpoint(6)), str(tmp_path / "half"), "--dtype", "bf16"]) == 0
    assert load(tmp_path / "half").dtype == torch.bfloat16


def test_tune_export_refuses_what_it_cannot_do(unbroken, tmp_path, capsys):
    damaged = shutil.copytree(unbroken.checkpoint(6), tmp_path / "damaged")
    (damaged / "model" / "config.json").write_text("{}")
    before = contents(tmp_path)
    for source, destination, phrase in [
        (unbroken.checkpoint(6), damaged, "already exists"),
        (unbroken.out, tmp_path / "new", "step_6"),
        (damaged, tmp_path / "new", "model/config.json does not match its checksum"),
        (damaged, damaged / "new", "inside the checkpoint"),
    ]:
        assert main(["export", str(source), str(destination)]) == 2
        assert phrase in capsys.readouterr().err
    assert contents(tmp_path) == before


SCALED_NORM = """import torch

import tuner


def scale_output(module, inputs, output):
    return output * module.scale


def fold_scale(tensors):
    return {"weight": tensors["weight"] * tensors["scale"]}
"""
CHANGE = """model.model.norm.scale = torch.nn.Parameter(torch.empty_like(model.model.norm.weight))
        model.model.norm.register_forward_hook(scale_output)
        tuner.initialize(model, "model.norm.scale", lambda scale: scale.uniform_(0.5, 1.5))
        tuner.export_with(model, "model.norm", fold_scale)
        stages = tuner"""


def test_a_recipes_change_is_folded_into_both_kinds_of_export(job, held_out, tmp_path, capsys):
    recipe = edited_recipe(tmp_path / "scaled.py", ("import tuner\n", SCALED_NORM), ("stages = tuner", CHANGE))
    job.train("max_steps=2", f"dataset_val.path={held_out}", recipe=recipe, ranks=2)
    load(job.out / "final")
    assert transformers_loss(job.out / "final", held_out) == pytest.approx(job.lines()[-1]["val_loss"], rel=1e-5)
    command = ["export", str(job.checkpoint(2)), str(tmp_path / "again")]
    assert main(command) == 2
    assert "--recipe" in capsys.readouterr().err
    assert main([*command, "--recipe", "full_finetune_distributed"]) == 2
    assert "has no fold_scale" in capsys.readouterr().err
    assert main([*command, "--recipe", str(recipe)]) == 0
    assert_same_weights(tmp_path / "again", job.out / "final")
