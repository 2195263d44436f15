"""Finding and downloading models, against a hub of our own on loopback."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.support.command import free_port
from tests.support.hub import COMMIT, TOKEN, find, point_at
from tuner import hub_client
from tuner.cli.main import main
from tuner.config import load_config, saved_adapter
from tuner.config.schema.training import ModelConfig
from tuner.data.system_prompt import inherited_system_prompt
from tuner.errors import UserError
from tuner.models.hub import describe_model, fetch_weights, weights_digest


def shards(folder):
    return sorted(file.name for file in folder.glob("model-*.safetensors"))


def test_only_what_is_needed_is_fetched_and_only_once(hub, sharded):
    source = find("acme/open")
    assert (source.revision, source.architecture.num_layers) == (COMMIT, 3)
    digest = weights_digest(source)
    assert sorted(hub.fetched) == sorted(file.name for file in sharded.glob("*.json"))

    assert [file.name for file in fetch_weights(source)] == shards(sharded)
    assert len(shards(sharded)) > 1
    fetch_weights(find("acme/open"))
    assert sorted(hub.fetched) == sorted(file.name for file in sharded.iterdir())
    assert digest == weights_digest(source) == weights_digest(find(sharded))


@pytest.mark.parametrize("status", [429, 503])
def test_every_request_may_fail_once(hub, sharded, monkeypatch, status):
    hub.hiccup, sleep = status, time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(seconds / 1000))
    monkeypatch.setattr(hub_client, "_PAUSES_S", (0,) * 10)  # here each file meets an error, and not just one
    files = fetch_weights(find("acme/open"))
    assert [file.read_bytes() for file in files] == [(sharded / name).read_bytes() for name in shards(sharded)]


def test_an_adapter_is_named_by_its_hub_id(hub, sharded, tmp_path, monkeypatch, capsys):
    from tests.transforms.oracles import make_adapter

    adapter = make_adapter(sharded, tmp_path / "made", r=3)
    (adapter / "tune.json").write_text('{"format": 1, "system_prompt": "Be brief"}')
    hub.files = {file.name: file.read_bytes() for file in adapter.iterdir()}

    def generate(name):
        settings = [f"model.path={sharded}", f"lora.adapter={name}", "prompt.user=Hi", "max_new_tokens=8", "device=cpu"]
        assert main(["run", "generate", *settings, "temperature=0"]) == 0
        return capsys.readouterr().out

    assert generate("acme/open") == generate(adapter)
    assert main(["download", "acme/open", "--output-dir", "fetched"]) == 0
    assert Path("fetched/adapter_model.safetensors").read_bytes() == hub.files["adapter_model.safetensors"]
    with pytest.raises(UserError, match=r"It is an adapter: set lora\.adapter=acme/open"):
        find("acme/open")

    saved_adapter._fetch_adapter.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    settings = [f"model.path={sharded}", "dataset.path=rows.jsonl", "output_dir=out", "lora.adapter=acme/open"]
    cfg = load_config(None, settings)
    assert cfg.lora.rank == 3 and inherited_system_prompt(cfg, find(sharded)) == "Be brief"


def test_the_digest_follows_content(sharded, tmp_path):
    copy = shutil.copytree(sharded, tmp_path / "copy")
    assert weights_digest(find(copy)) == weights_digest(find(sharded))
    file = copy / shards(copy)[-1]
    file.write_bytes(file.read_bytes()[:-4] + b"1234")
    assert weights_digest(find(copy)) != weights_digest(find(sharded))


def test_without_a_network_the_cache_serves(hub, monkeypatch, caplog):
    digest = weights_digest(source := find("acme/open"))
    fetch_weights(source)
    point_at(monkeypatch, free_port())
    assert weights_digest(find("acme/open")) == digest
    assert "the copy in the cache is used" in caplog.text
    with pytest.raises(UserError, match=r"cannot be reached .*\n.*tune download acme/gated"):
        find("acme/gated")


@pytest.mark.parametrize(
    ("path", "revision", "expected"),
    [
        ("acme/gated", None, "Accept its licence at https://huggingface.co/acme/gated, then log in"),
        ("acme/opne", None, "neither a folder here nor a model that the hub lets you read"),
        ("acme/open", "v9", "has no revision v9"),
        ("models/frist", None, "Did you mean models/first?"),
        ("./nowhere", None, "no such folder"),
        ("models", None, "Did you mean .*models/first?"),
        ("models/first/config.json", None, "which is a file"),
        ("models/first", "v1", "Set model.revision=null"),
    ],
)
def test_a_model_that_cannot_be_had_says_how(hub, sharded, path, revision, expected):
    shutil.copytree(sharded, "models/first")
    with pytest.raises(UserError, match=expected):
        find(path, revision)


def test_weights_that_will_not_fit_or_are_missing_are_refused_first(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(UserError, match=r"acme/open needs .* free"):
        find("acme/open")
    assert not any(file.endswith(".safetensors") for file in hub.fetched)
    hub.files = {"config.json": hub.files["config.json"], "model.gguf": b"x"}
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "another_cache")
    with pytest.raises(UserError, match="no safetensors weights"):
        find("acme/open")


def test_a_broken_folder_is_named(sharded, tmp_path):
    copy = shutil.copytree(sharded, tmp_path / "copy")
    file = copy / shards(copy)[0]
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="git lfs pull"):
        fetch_weights(find(copy))
    file.unlink()
    with pytest.raises(UserError, match=f"{file.name} is missing"):
        weights_digest(find(copy))
    (copy / "config.json").write_text('{"a": 1,}')
    with pytest.raises(UserError, match=r"config\.json is not valid JSON: .* line 1"):
        find(copy)


def test_a_description_takes_the_config_alone(hub):
    assert describe_model(ModelConfig(path="meta-llama/Llama-3.3-70B-Instruct"))["num_hidden_layers"] == 80
    assert describe_model(ModelConfig(path="acme/open"))["num_hidden_layers"] == 3
    assert hub.fetched == ["config.json"]


def test_download_makes_a_folder_and_replaces_nothing(hub, sharded, capsys):
    command = ["download", "acme/gated", "--output-dir", "model", "--hf-token", TOKEN]
    assert main(command[:-2]) == 2
    assert main([*command, "--ignore-patterns", "*.safetensors,LICENSE"]) == 0
    assert not shards(Path("model"))
    assert main(command) == 0
    assert {file.name for file in Path("model").glob("[!.]*")} == {"LICENSE", *(f.name for f in sharded.iterdir())}
    assert weights_digest(find("model")) == weights_digest(find(sharded))

    Path("model/LICENSE").write_text("mine")
    assert main(command) == 2
    assert "model/LICENSE already exists" in capsys.readouterr().err
    assert Path("model/LICENSE").read_text() == "mine"


@pytest.mark.parametrize(
    ("there", "said"),
    [
        ("config.json", "already holds config.json"),
        ("model.safetensors", "already holds model.safetensors"),  # the download's weights have other names
        ("a link", "is a link to another folder"),
        ("a file", "cannot be written"),
        ("another user's", "belongs to another user"),
    ],
)
def test_download_links_into_no_folder_but_its_own(hub, monkeypatch, capsys, there, said):
    monkeypatch.setattr("tuner.compat.stock_configs.DOWNLOADS", Path("downloads").absolute())
    folder = Path("downloads/open")
    Path("downloads/mine").mkdir(parents=True)
    if there == "a link":
        folder.symlink_to("mine")
    elif there == "a file":
        folder.write_text("mine")
    elif there == "another user's":
        folder.mkdir()
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        folder.mkdir()
        (folder / there).write_text("mine")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path("downloads").rglob("*")}

    before = contents()
    assert main(["download", "acme/open"]) == 0
    out, err = capsys.readouterr()
    assert said in err and f"checkpointer.checkpoint_dir={out.strip()}" in err
    assert contents() == before


def test_download_fills_the_cache_for_offline_runs(hub, sharded, monkeypatch, capsys):
    monkeypatch.setattr("tuner.compat.stock_configs.DOWNLOADS", Path("downloads").absolute())
    assert main(["download", "acme/open", "--ignore-patterns", "*.safetensors"]) == 0
    capsys.readouterr()
    assert main(["download", "acme/open", "--source", "huggingface"]) == 0
    assert weights_digest(find("downloads/open")) == weights_digest(find(sharded))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = find("acme/open")
    assert capsys.readouterr().out == f"{source.folder}\n"
    assert [file.name for file in fetch_weights(source)] == shards(sharded)
