"""`tune push`, against a stand-in for the hub on loopback."""

import json
import shutil

import pytest
import torch

from tests.run.harness import Job
from tests.support.tiny import make_model
from tests.support.writable_hub import Repo, writable_hub  # noqa: F401 (a fixture)

REPO = "acme/bot"
MODEL = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
BESIDE = {".gitattributes", ".tune_push.json", "README.md", "chat_template.jinja", "tune.json"}


@pytest.fixture
def repos(writable_hub):  # noqa: F811
    return writable_hub.repos


@pytest.fixture(scope="module")
def lora_run(dropout_model, chats, tmp_path_factory):
    run = Job(dropout_model, chats, tmp_path_factory.mktemp("lora_run") / "out")
    run.train("lora.rank=2", "max_steps=2")
    return run


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(8)[None]).logits


def loaded(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name)


def test_a_run_goes_up_privately_as_its_final_model_and_nothing_else(finished, repos, command, tmp_path):
    for name in ("tokenizer_notes.txt", ".env", "train.jsonl", "model-00001-of-00002.safetensors"):
        (finished.out / "final" / name).write_text("private")
    rehearsed = command("push", finished.out, REPO, "--dry-run").out
    assert not repos and "Nothing was sent" in rehearsed
    listing, left_out = command("push", finished.out, REPO).out.split("Left out:")
    files = repos[REPO].files
    assert repos[REPO].private and files.keys() == MODEL | BESIDE
    assert {line.split()[-1] for line in listing.splitlines()[1:]} == files.keys() - {".gitattributes"}
    assert "train.jsonl" in left_out and rehearsed.startswith(listing)
    assert files["README.md"] == (finished.out / "final" / "README.md").read_bytes()
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    assert torch.equal(logits(loaded(REPO)), logits(loaded(finished.out / "final")))


def test_nothing_becomes_public_without_the_flag(unbroken, repos, command):
    repos["acme/open"] = Repo(private=False)
    assert "acme/open is public" in command("push", unbroken.out, "acme/open", status=2).err
    assert len(repos["acme/open"].files) == 1
    command("push", unbroken.out, "acme/open", "--public")
    assert repos["acme/open"].files.keys() >= MODEL

    command("push", unbroken.out, REPO)
    repos[REPO].files["notes.md"] = b"ours alone"
    assert "would also publish notes.md" in command("push", unbroken.out, REPO, "--public", status=2).err
    assert repos[REPO].private
    del repos[REPO].files["notes.md"]
    assert "its earlier commits" in command("push", unbroken.out, REPO, "--public", "--dry-run").err
    assert repos[REPO].private
    command("push", unbroken.out, REPO, "--public")
    assert not repos[REPO].private


def test_a_second_push_removes_stale_weights_and_keeps_a_users_files(unbroken, sharded, repos, command):
    command("push", unbroken.out, REPO)
    theirs = {"README.md": b"Written on the hub.", "bot.gguf": b"weights", "onnx/config.json": b"{}"}
    repos[REPO].files |= theirs
    folder = shutil.copytree(sharded, "sharded")
    shutil.copy(unbroken.out / "final" / "README.md", folder)
    out = command("push", folder, REPO).out
    files = repos[REPO].files
    assert "model.safetensors" not in files and "Kept as someone wrote it there: README.md" in out
    assert theirs.items() <= files.items() and b"finetuned" in files["MODEL_CARD.md"]
    assert torch.equal(logits(loaded(REPO)), logits(loaded(sharded)))
    command("push", unbroken.out, REPO)
    assert [name for name in files if "safetensors" in name] == ["model.safetensors"]


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json", "generation_config.json"])
def test_a_model_that_someone_else_put_there_is_not_replaced(name, unbroken, repos, command):
    repos[REPO] = Repo(private=True, files={name: b"theirs"})
    assert f"holds {name}, which tune did not push" in command("push", unbroken.out, REPO, status=2).err
    assert repos[REPO].files == {name: b"theirs"}


def test_a_commit_that_comes_in_between_is_not_overwritten(unbroken, writable_hub, repos, command):  # noqa: F811
    writable_hub.before_commit = lambda: repos[REPO].files.update({"README.md": b"theirs"})
    assert "someone changed the repo meanwhile" in command("push", unbroken.out, REPO, status=1).err
    assert repos[REPO].files["README.md"] == b"theirs"


def test_an_adapter_names_no_local_path_and_loads_from_the_hub(lora_run, repos, command):
    from peft import AutoPeftModelForCausalLM

    adapter = shutil.copytree(lora_run.out / "final" / "adapter", "adapter")
    with open(f"{adapter}/README.md", "w") as card:  # noqa: PTH123
        card.write(f"---\nbase_model: {lora_run.model}\n---\nTrained on {lora_run.model}.\n")
    assert "--base-model" in command("push", adapter, "acme/nameless").err
    command("push", lora_run.out, "acme/merged")
    command("push", lora_run.model, "acme/base")
    command("push", adapter, REPO, "--base-model", "acme/base")
    for repo in repos.values():
        assert not any(str(lora_run.model.parent).encode() in content for content in repo.files.values())
    assert json.loads(repos["acme/merged"].files["adapter/adapter_config.json"])["base_model_name_or_path"] is None
    merged = logits(loaded("acme/merged"))
    assert not torch.allclose(merged, logits(loaded("acme/base")), atol=1e-4)
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(REPO)), merged)


def test_what_cannot_be_pushed_is_refused_before_a_repo_is_made(finished, repos, command, tmp_path, monkeypatch):
    def refusal(folder, repo=REPO, *flags):
        return command("push", folder, repo, *flags, status=2).err

    assert "is a checkpoint" in refusal(finished.checkpoint(2))
    assert "holds no model" in refusal(finished.out / "logs")
    assert "is not a hub id" in refusal(finished.out, "bot")
    assert "--base-model has no use" in refusal(finished.out, REPO, "--base-model", "acme/base")
    next(make_model(tmp_path / "torn", shard_size="80KB").glob("model-00002*")).unlink()
    assert "is incomplete: it has no model-00002" in refusal(tmp_path / "torn")
    monkeypatch.setenv("HF_TOKEN", "expired")
    assert "hf auth login" in refusal(finished.out)
    (finished.out / "summary.json").write_text('{"status": "running"}')
    assert "has not finished" in refusal(finished.out) and not repos
