"""Whole runs with pictures: resumes, exports, DPO and distillation, `tune plan` and `tune verify`."""

import json
import signal
from functools import partial

import numpy as np
import pytest
import torch

from tests.models import vision_zoo, zoo
from tests.objectives.helpers import BETA, KD_RATIO, job_of, make_pairs, read_rows, sequences_of
from tests.run.harness import assert_same_weights, at_step, tune_export, weights
from tests.support.ranks import start_fork_server
from tests.support.tiers import slow
from tests.support.tiny import make_chats
from tuner.cli.main import main
from tuner.core.batch import TokenSequence
from tuner.core.images import ImageSpan
from tuner.errors import Stopped, UserError

GIB = 2**30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_zoo.folders_of(tmp_path_factory)


def spans_of(model, row):
    """Over the first header. Rows 0 and 2 have one picture, and rows 1 and 3 another."""
    picture, tokens = vision_zoo.store_of(model).picture(row % 2 * 2)
    return [ImageSpan(picture, 1, 1 + len(tokens))]


def give_pictures(model, patch):
    """A fault for `Job`, by which a text file's rows get pictures."""
    from tuner.data.preparation import ROW_READER
    from tuner.rehearsal.pictures import with_pictures

    read = ROW_READER.current
    patch.setattr(ROW_READER, "current", lambda *a: with_pictures(read(*a), lambda row, _: spans_of(model, row.id)))


def pictured(job):
    return {"faults": [partial(give_pictures, job.model)]}


@torch.no_grad()
def answer_logits(model, folder, row, turns):
    """By transformers: the logits of the answers' tokens, and those tokens."""
    (ids, trained), spans = map(np.array, sequences_of(folder, turns)), spans_of(folder, row)
    ids[spans[0].start : spans[0].stop] = vision_zoo.IMAGE
    inputs = vision_zoo.image_inputs(TokenSequence(row, ids, trained, spans))
    return model(input_ids=torch.tensor(ids)[None], **inputs).logits[0, :-1][trained[1:]], torch.tensor(ids[trained])


def loss_of(model, job):
    scored = [answer_logits(model, job.model, n, row["messages"]) for n, row in enumerate(read_rows(job.data)[:4])]
    return torch.nn.functional.cross_entropy(*map(torch.cat, zip(*scored, strict=True))).item()


@pytest.fixture
def chat_job(folder, tmp_path):
    return lambda family: job_of(folder(family), make_chats(tmp_path / "chats.jsonl", 4), tmp_path / "out", "epochs=3")


@pytest.mark.parametrize("family", ["idefics3", *slow("qwen3-vl", "qwen3.5-moe", "gemma3", "gemma4")])
def test_the_export_is_the_checkpoints_own_class_as_it_was_trained(family, chat_job, tmp_path):
    job = chat_job(family).plus("vision.train=all", "save_every_n_steps=2")
    job.train(**pictured(job))
    export = tune_export(job.checkpoint(2), tmp_path / "export")
    assert loss_of(zoo.load(job.model), job) == pytest.approx(job.column("loss")[0], rel=1e-5)
    assert loss_of(zoo.load(export), job) == pytest.approx(job.column("loss")[2], rel=1e-5)
    before, after = weights(job.model), weights(job.out / "final")
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    assert any(not torch.equal(after[name], before[name]) for name in before if "patch_emb" in name)
    card = (export / "README.md").read_text()
    assert "image-text-to-text" in card and '"type": "image_url"' in card


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["vision.train=all", "vision.train=none", "lora.targets=[all-linear,tower]"])
def test_a_run_resumes_on_another_layout(settings, chat_job, tmp_path):
    whole = chat_job("gemma4").plus(settings)
    whole.train(**pictured(whole))
    job = whole.at(tmp_path / "stopped")
    stop = at_step(1, partial(signal.raise_signal, signal.SIGTERM))
    job.attempt(ranks=2, faults=[*pictured(job)["faults"], stop]).ended(Stopped)
    job.train("pipeline_parallel_dim=2", ranks=2, **pictured(job))
    assert job.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    torch.testing.assert_close(weights(job.out / "final"), weights(whole.out / "final"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["idefics3", *slow("qwen3-vl", "gemma4")])
def test_peft_loads_an_adapter_of_the_tower_and_the_projector(family, chat_job, tmp_path):
    from peft import PeftModel

    job = chat_job(family).plus("lora.targets=[all-linear,tower,projector]", "optimizer.lr=0.03", "save_at_end=true")
    job.train("lora.tokens=[]", **pictured(job))
    final = job.out / "final"
    adapted = PeftModel.from_pretrained(zoo.load(job.model), final / "adapter")
    assert loss_of(adapted, job) == pytest.approx(loss_of(zoo.load(final), job), rel=1e-5)
    assert any(each.any() for name, each in adapted.named_parameters() if "lora_B" in name and "vis" in name)
    assert_same_weights(tune_export(job.checkpoint(3), tmp_path / "export"), final)


@pytest.mark.parametrize("ranks", [1, *slow(2)])
def test_dpo(ranks, folder, tmp_path):
    job = job_of(folder("idefics3"), make_pairs(tmp_path / "pairs.jsonl", 4), tmp_path / "out", f"dpo.beta={BETA}")
    job.train(
        "epochs=2",
        "vision.train=all",
        "save_every_n_steps=1",
        "keep_last_n_checkpoints=2",
        ranks=ranks,
        **pictured(job),
    )

    def margins(model):
        def logprob(number, turns):
            return -torch.nn.functional.cross_entropy(*last_answer(model, number, turns), reduction="sum")

        rows = enumerate(read_rows(job.data))
        return torch.stack(
            [logprob(n, row["prompt"] + row["chosen"]) - logprob(n, row["prompt"] + row["rejected"]) for n, row in rows]
        )

    def last_answer(model, number, turns):
        return (each[-len(turns[-1]["content"]) - 1 :] for each in answer_logits(model, job.model, number, turns))

    gain = margins(zoo.load(tune_export(job.checkpoint(1), tmp_path / "export"))) - margins(zoo.load(job.model))
    expected = -torch.nn.functional.logsigmoid(BETA * gain).mean().item()
    assert job.column("loss") == pytest.approx([np.log(2), expected], rel=1e-4)


@pytest.mark.parametrize("ranks", [1, *slow(2)])
def test_distillation_from_a_teacher_with_a_tower_of_its_own(ranks, chat_job, folder):
    job = chat_job("idefics3").plus(f"teacher.path={folder('smolvlm')}", f"kd_ratio={KD_RATIO}", "epochs=1")
    job.train(ranks=ranks, **pictured(job))
    ours, theirs = (
        torch.cat([answer_logits(model, job.model, n, row["messages"])[0] for n, row in enumerate(read_rows(job.data))])
        for model in (zoo.load(job.model), zoo.load(folder("smolvlm")))
    )
    kl = torch.nn.functional.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    assert job.column("kd_loss") == pytest.approx([kl.item()], rel=1e-4)


def test_a_teacher_that_takes_other_pixels_is_refused(chat_job, folder):
    job = chat_job("idefics3").plus(f"teacher.path={folder('gemma3')}")
    job.attempt(**pictured(job)).ended(UserError, "cuts pictures into other tokens")


@pytest.mark.parametrize(
    ("family", "settings"),
    slow(
        ("idefics3", "pipeline_parallel_dim=2 --images"),
        ("qwen3-vl", "context_parallel_dim=2 vision.train=all"),
        ("qwen3.5", "tensor_parallel_dim=2 vision.train=projector"),
        ("gemma3", "lora.targets=[all-linear,tower] dpo.beta=0.1"),
        ("gemma4", "vision.train=all dataset.packed=true"),
    ),
)
def test_verify(family, settings, folder, capsys):
    start_fork_server()
    job = [f"model.path={folder(family)}", "dataset.path=unread.jsonl", *settings.split()]
    assert main(["verify", "--nproc_per_node=2", *job]) == 0
    assert "narrow vision tower" in capsys.readouterr().out


def test_a_plan_counts_the_tower_only_with_images(folder, tmp_path, capsys):
    config = json.loads((folder("idefics3") / "config.json").read_text())
    config["vision_config"] |= {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def parts(*more):
        job = [f"model.path={tmp_path}", "dataset.path=unread.jsonl", "global_batch_size=1", "dtype=bf16", *more]
        assert main(["plan", "--json", "--no-search", *job]) == 0
        return {name: size * GIB for name, size in json.loads(capsys.readouterr().out)["parts"].items()}

    text, trained = parts(), parts("vision.train=all")
    tower = 4 * (4 * 512**2 + 2 * 512 * 2048) * 2
    assert trained["weights"] - text["weights"] == pytest.approx(tower, rel=0.05)
    assert trained["optimizer"] - text["optimizer"] == pytest.approx(2 * tower, rel=0.05)
    assert sum(trained.values()) > 4 * tower + 510 * 4 * 4 * (8 * 512 + 2 * 2048) * 2 / 2
