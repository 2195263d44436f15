"""The published SmolVLM, from a CSV file to an export, against transformers' own processor and model."""

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image, ImageDraw

from tests.data.helpers import config_of, sequences
from tests.evaluation.answering import read_lines
from tests.run.harness import Job
from tests.support.seeing import Transformers, about
from tuner.data import prepare_data
from tuner.models.hub import find_model

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROWS = [("red.png", "Which colour?", "Red."), ("blue.png", "Which colour?", "Blue."), ("red.png", "Shape?", "A disc.")]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not try_to_load_from_cache(NAME, "model.safetensors"), reason=f"needs `tune download {NAME}`"),
]


@torch.no_grad()
def transformers_loss(name, folder, **processor_settings):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(name, **processor_settings)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    total, count = 0.0, 0
    for file, question, answer in ROWS:
        user = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        text = processor.apply_chat_template([user], add_generation_prompt=True)
        ending = f" {answer}<end_of_utterance>"
        inputs = processor(text=text + ending, images=[Image.open(folder / file)], return_tensors="pt")
        trained = len(processor.tokenizer.encode(ending, add_special_tokens=False))
        logits, targets = model(**inputs).logits[0, -trained - 1 : -1], inputs["input_ids"][0, -trained:]
        total, count = total + torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), count + trained
    return total.item() / count


@pytest.fixture(autouse=True)
def _rows(tmp_path):
    for colour in ("red", "blue"):
        image = Image.new("RGB", (200, 120), "white")
        ImageDraw.Draw(image).ellipse((60, 20, 140, 100), colour)
        image.save(tmp_path / f"{colour}.png")
    (tmp_path / "rows.csv").write_text("\n".join(map(",".join, [("image", "prompt", "completion"), *ROWS])))


def test_the_checkpoints_own_tiles_are_transformers(tmp_path):
    from transformers import AutoProcessor

    cfg = config_of(NAME, tmp_path / "rows.csv")
    ours, (file, question, answer) = sequences(prepare_data(cfg, find_model(cfg.model)))[0], ROWS[0]
    processor = AutoProcessor.from_pretrained(NAME)
    text = processor.apply_chat_template(
        [about(question), {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
    )
    theirs = processor(text=text, images=[Image.open(tmp_path / file)], return_tensors="pt")
    ((picture, *_),) = ours.images
    assert ours.tokens.tolist() == theirs["input_ids"][0].tolist() and theirs["pixel_values"].shape[1] == 13
    assert torch.equal(picture.store.pixels(picture)["pixel_values"], theirs["pixel_values"])


def test_greedy_answers_are_transformers(command, tmp_path):
    settings = "prompt.path=rows.csv", "vision.processor.do_image_splitting=false", "max_new_tokens=12", "device=cpu"
    lines = read_lines(command("run", "generate", f"model.path={NAME}", *settings, "dtype=fp32").out)
    theirs = Transformers(NAME, do_image_splitting=False)
    expected = [theirs.answer([about(question)], [Image.open(tmp_path / file)], 12) for file, question, _ in ROWS]
    assert [line["answer"] for line in lines] == expected
    assert "red" in expected[0].lower() and "blue" in expected[1].lower()


def test_the_loss_is_transformers_before_a_step_and_in_the_export(tmp_path):
    settings = "device=cpu", "dtype=fp32", "global_batch_size=3", "epochs=2", "lr_scheduler.name=constant"
    job = Job(NAME, tmp_path / "rows.csv", tmp_path / "out", settings)
    job.train("vision.processor.do_image_splitting=false", "lora.targets=[q_proj,projector]", "export_every_epoch=true")
    before, after = job.column("loss")
    assert before == pytest.approx(transformers_loss(NAME, tmp_path, do_image_splitting=False), rel=1e-4)
    # The export's processor takes one tile without being told.
    assert after == pytest.approx(transformers_loss(job.out / "epoch_0", tmp_path), rel=1e-4)
    assert after < before
