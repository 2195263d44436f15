"""Reading a checkpoint: its formats, and each way in which its files can disagree with its config."""

import json
import shutil
from pathlib import PurePosixPath

import pytest
import torch

from tests.models import zoo
from tests.support.hub import find
from tests.support.tiny import make_model
from tuner.cli.main import main
from tuner.errors import UserError
from tuner.models.hub import fetch_weights

TOKENS = torch.randint(0, 259, (40,), generator=torch.Generator().manual_seed(0))
EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def expected(tiny_model):
    return zoo.their_logits(tiny_model, TOKENS)


def assert_gives(folder, expected):
    torch.testing.assert_close(zoo.our_logits(folder, TOKENS), expected, atol=2e-5, rtol=0)


def as_bin(source, folder, shards=1, **options):
    """As transformers 4 saved it, with both names of a tied weight."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    tensors = zoo.stored_tensors(source)
    tensors["lm_head.weight"] = tensors[EMBEDDING]
    files = (
        [f"pytorch_model-{i + 1:05}-of-{shards:05}.bin" for i in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    )
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_sharded_safetensors(tmp_path, expected):
    folder = make_model(tmp_path, shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_gives(folder, expected)


@pytest.mark.parametrize("form", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_bin_files(form, tiny_model, tmp_path, expected):
    assert_gives(as_bin(tiny_model, tmp_path, **form), expected)


@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files_on_a_hub(shards, hub, tiny_model, tmp_path, expected):
    hub.files = {file.name: file.read_bytes() for file in as_bin(tiny_model, tmp_path / "model", shards).iterdir()}
    source = find("acme/open")
    assert not any(file.endswith(".bin") for file in hub.fetched)
    assert [file.suffix for file in fetch_weights(source)] == [".bin"] * shards
    assert main(["download", "acme/open", "--output-dir", "copy"]) == 0
    assert_gives(tmp_path / "copy", expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({NORM: PurePosixPath("a")}, "holds Python objects other than tensors"),
        ({"model": {NORM: torch.ones(2)}, "step": 3}, "is not a table of named tensors"),
    ],
)
def test_a_bin_file_with_more_than_tensors_is_refused(content, message, tiny_model, tmp_path):
    torch.save(content, as_bin(tiny_model, tmp_path) / "pytorch_model.bin")
    with pytest.raises(UserError, match=f"pytorch_model.bin .*{message}"):
        zoo.our_logits(tmp_path, TOKENS)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_cut_file_is_refused(name, tiny_model, tmp_path):
    file = (as_bin(tiny_model, tmp_path) if name.endswith("bin") else zoo.with_tensors(tiny_model, tmp_path, {})) / name
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"(?s){name} .*Download or copy it again"):
        zoo.our_logits(tmp_path, TOKENS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_files(dtype, tiny_model, tmp_path):
    zoo.with_tensors(tiny_model, tmp_path, {name: t.to(dtype) for name, t in zoo.stored_tensors(tiny_model).items()})
    assert_gives(tmp_path, zoo.their_logits(tmp_path, TOKENS))


def test_stored_rope_frequencies_are_not_used(tiny_model, tmp_path, expected):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(4)}
    assert_gives(zoo.with_tensors(tiny_model, tmp_path, stale), expected)


def test_a_tied_weight_stored_under_the_head_alone(tiny_model, tmp_path, expected):
    moved = {"lm_head.weight": zoo.stored_tensors(tiny_model)[EMBEDDING], EMBEDDING: None}
    assert_gives(zoo.with_tensors(tiny_model, tmp_path, moved), expected)


def test_a_different_head_is_refused_while_tied_and_kept_once_untied(tiny_model, tmp_path, expected):
    zoo.with_tensors(tiny_model, tmp_path, {"lm_head.weight": 2 * zoo.stored_tensors(tiny_model)[EMBEDDING]})
    with pytest.raises(UserError, match=r'(?s)lm_head.weight that differs.*"tie_word_embeddings": false'):
        zoo.our_logits(tmp_path, TOKENS)
    assert_gives(zoo.edit_config(tmp_path, tie_word_embeddings=False), 2 * expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks {NORM}, which would be left uninitialised"),
        ({NORM: torch.ones(7)}, rf"has {NORM} of shape \[7\], but config.json makes it \[30\]"),
        ({EMBEDDING: torch.ones(250, 30)}, rf"has {EMBEDDING} of shape \[250, 30\]"),
        ({NORM: torch.ones(30, dtype=torch.int8)}, f"stores {NORM} as I8"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(41)}, "up_proj.bias, for which its config.json has no place"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(changes, message, tiny_model, tmp_path):
    with pytest.raises(UserError, match=message):
        zoo.our_logits(zoo.with_tensors(tiny_model, tmp_path, changes), TOKENS)


def test_a_fused_tensor_is_named_as_its_file_names_it(tmp_path):
    name, phi = "model.layers.1.self_attn.qkv_proj.weight", zoo.make(tmp_path / "phi", *zoo.NATIVE["phi3"])
    with pytest.raises(UserError, match=rf"{name} of shape \[48, 48\], but config.json makes it \[96, 48\]"):
        zoo.our_logits(zoo.with_tensors(phi, tmp_path / "narrow", {name: torch.ones(48, 48)}), TOKENS)
    with pytest.raises(UserError, match=f"lacks {name}"):
        zoo.our_logits(zoo.with_tensors(phi, tmp_path / "lacking", {name: None}), TOKENS)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_under_each_published_prefix(prefix, tmp_path):
    source = zoo.make(tmp_path / "source", *zoo.NATIVE["gemma3-vision"])
    text = {name: t for name, t in zoo.stored_tensors(source).items() if "language_model" in name}
    renamed = {prefix + name.rpartition("model.")[2]: tensor for name, tensor in text.items()}
    assert_gives(
        zoo.with_tensors(source, tmp_path / "copy", dict.fromkeys(text) | renamed), zoo.their_logits(source, TOKENS)
    )


def test_an_initializer_that_fills_nothing_is_refused(tiny_model):
    from tuner.assembly.model_edits import initialize

    with pytest.raises(UserError, match=f"leaves {NORM} uninitialised"):
        zoo.our_logits(tiny_model, TOKENS, change=lambda model: initialize(model, NORM, torch.zeros_like))


def test_added_tokens_leave_the_old_logits_and_start_near_their_mean(tiny_model, expected):
    old, new = zoo.our_logits(tiny_model, TOKENS, vocab_size=270).split([263, 7], dim=1)
    torch.testing.assert_close(old, expected, atol=2e-5, rtol=0)
    assert (new - expected.mean(1, keepdim=True)).abs().max() < 0.05
    assert len(new[0].unique()) == 7
