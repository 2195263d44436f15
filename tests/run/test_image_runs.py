"""Whole runs from a table of image files, against transformers with the exported processor."""

import re

import pytest
import torch

from tests.data.image_helpers import noise, write_images
from tests.run.harness import Job
from tests.support.command import tune
from tests.support.seeing import make_smolvlm
from tests.support.tiers import slow
from tuner.errors import UserError

ROWS = [(image, f"Question {question}?", f"Answer {image * question}") for question in (1, 2) for image in range(4)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_smolvlm(tmp_path_factory.mktemp("smolvlm") / "model")


@pytest.fixture
def job(model, tmp_path):
    write_images(tmp_path / "photos", 4)
    lines = ["image,question,answer", *(f"photos/{image}.png,{asked},{answer}" for image, asked, answer in ROWS)]
    (tmp_path / "photos.csv").write_text("\n".join(lines))
    return Job(model, tmp_path / "photos.csv", tmp_path / "run").plus("vision.processor.size.longest_edge=16")


def their_loss(model, export):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    network, processor = AutoModelForImageTextToText.from_pretrained(model), AutoProcessor.from_pretrained(export)
    losses = []
    for image, asked, answer in ROWS:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": asked}]}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        texts = (prompt, f"{prompt} {answer}<end_of_utterance>")
        shorter, inputs = (processor(text=text, images=[noise(image)], return_tensors="pt") for text in texts)
        start = shorter["input_ids"].shape[1]
        logits, targets = network(**inputs).logits[0, start - 1 : -1], inputs["input_ids"][0, start:]
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize("ranks", [1, *slow(2)])
def test_the_first_loss_is_that_of_transformers_with_the_exported_processor(job, ranks):
    job.train("global_batch_size=8", ranks=ranks)
    assert job.column("loss")[0] == pytest.approx(their_loss(job.model, job.out / "final"), rel=1e-5)


def test_a_resume_is_exact_and_refuses_a_changed_image(job, tmp_path):
    job = job.plus("epochs=2")
    unbroken = job.at(tmp_path / "unbroken")
    unbroken.train("vision.cache_gib=0")
    job.stop_after(1)
    noise(9).save(tmp_path / "photos" / "2.png")
    job.attempt().ended(UserError, "dataset gives other tokens (from its rows, images")
    noise(2).save(tmp_path / "photos" / "2.png")
    job.train()
    assert job.column("loss") == unbroken.column("loss")


@pytest.mark.slow
def test_text_imports_nothing_of_the_extra_though_the_model_has_a_tower(model, chats, tmp_path):
    job = Job(model, chats, tmp_path / "run").plus("max_steps=1")
    listed = tune("run", *job.overrides(), env={"PYTHONPROFILEIMPORTTIME": 1}).stderr
    imported = set(re.findall(r"^import time:.*\| +(\w+)", listed, re.MULTILINE))
    assert "torch" in imported and not imported & {"PIL", "transformers"}
