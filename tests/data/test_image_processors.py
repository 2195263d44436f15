"""Tokens and pixels, against transformers' whole processor for each family."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from tests.data.helpers import assistant, config_of, decoded, sequences, user, write_chats, write_rows
from tests.data.image_helpers import (
    FAMILIES,
    ONE_TILE,
    data_url,
    make_family,
    noise,
    png,
    prepared,
    their_inputs,
    their_processor,
)
from tuner.data.images import decoding
from tuner.data.images.image_file import ImageFile
from tuner.data.images.prompts import with_images
from tuner.data.notes import RowError
from tuner.data.tokenizer import Tokenizer
from tuner.errors import UserError
from tuner.generation.prompt import Prompt, PromptEncoder

IMAGES = [noise(0, (30, 17)), noise(1, (9, 40)), noise(2, (16, 16))]


def text(words):
    return {"type": "text", "text": words}


CONVERSATION = [
    user([{"type": "image"}, text("And this:\n"), {"type": "image"}, text("Which is wider?")]),
    assistant([text("The first.")]),
    user([text("Now?"), {"type": "image"}]),
    assistant([text("Neither.")]),
]


def assert_same(tokens, spans, theirs, image_token):
    assert list(tokens) == theirs["input_ids"][0].tolist()
    pixels = [span.picture.store.pixels(span.picture) for span in spans]
    for key in theirs.keys() & {"pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids"}:
        axis = int("pixel_attention_mask" in theirs)
        assert torch.equal(torch.cat([each[key] for each in pixels], axis), theirs[key])
    covered = np.zeros(len(tokens), bool)
    for _, start, stop in spans:
        covered[start:stop] = True
        assert tokens[start] == tokens[stop - 1] == image_token
    assert covered[np.array(tokens) == image_token].all()
    grids = [(rows // 2, columns // 2) for _, rows, columns in theirs.get("image_grid_thw", torch.empty(0)).tolist()]
    assert [span.picture.grid for span in spans] == (grids or [None] * len(spans))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_rows_and_prompts_have_the_tokens_and_pixels_of_the_familys_processor(model_type, tmp_path, monkeypatch):
    source = make_family(tmp_path / "model", model_type)
    processor, image_token = their_processor(source, monkeypatch), source.architecture.vision.image_token_id
    path = write_chats(tmp_path / "rows.jsonl", CONVERSATION, images=list(map(data_url, IMAGES)))
    data = prepared(source, path)
    last = sequences(data)[-1]
    assert_same(last.tokens, last.images, their_inputs(processor, CONVERSATION, IMAGES), image_token)
    trained = [answer for _, answers in decoded(data) for answer in answers]
    assert [answer.partition("<")[0].strip() for answer in trained] == ["The first.", "Neither."]

    encoder = PromptEncoder(Tokenizer(config_of(source.folder, None).tokenizer, source), [], 1000)
    messages = with_images(CONVERSATION[:3], IMAGES)
    ours = encoder.tokens_of(Prompt(messages))
    assert_same(*ours, their_inputs(processor, CONVERSATION[:3], IMAGES, add_generation_prompt=True), image_token)


@pytest.mark.parametrize(
    ("model_type", "overrides", "tokens"),
    [
        ("idefics3", [ONE_TILE, "vision.processor.max_image_size.longest_edge=24"], 9),
        ("qwen3_vl", ["vision.processor.max_pixels=256"], 2),
        ("gemma4", ["vision.processor.max_soft_tokens=140"], 120),
    ],
)
def test_overrides_apply_and_the_exported_processor_has_them(model_type, overrides, tokens, tmp_path, monkeypatch):
    source, image = make_family(tmp_path / "model", model_type), IMAGES[0]
    messages = [user([{"type": "image"}, text("What?")]), assistant([text("Noise.")])]
    data = prepared(source, write_chats(tmp_path / "rows.jsonl", messages, image=data_url(image)), *overrides)
    for name, content in data.tokenizer_files.files.items():
        (tmp_path / name).write_bytes(content)
    theirs = their_inputs(their_processor(source, monkeypatch, tmp_path), messages, [image])
    (sequence,), image_token = sequences(data), source.architecture.vision.image_token_id
    assert_same(sequence.tokens, sequence.images, theirs, image_token)
    assert (sequence.tokens == image_token).sum() == tokens


@pytest.mark.parametrize(
    ("model_type", "override", "words"),
    [
        ("idefics3", "do_image_spliting=false", "Did you mean do_image_splitting"),
        ("idefics3", "do_image_splitting=sometimes", "does not work"),
        ("idefics3", "max_image_size.longest_edge=20", "multiple of 8"),
        ("idefics3", "size.shortest_edge=20", "size takes longest_edge"),
        ("idefics3", "image_std=0.0", "not be finite"),
        ("qwen3_vl", "patch_size=8", "no setting that this model's images can change"),
        ("qwen3_vl", "max_pixels=10", "at most max_pixels"),
        ("gemma4", "max_soft_tokens=71", "must be one of"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_wrong_override_is_refused(model_type, override, words, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"q": "What?", "a": "Noise.", "image": data_url(IMAGES[0])}])
    with pytest.raises(UserError, match=f"(?s)vision.processor is.*{words}"):
        prepared(make_family(tmp_path / "model", model_type), path, f"vision.processor.{override}")


def test_a_template_without_images_gets_the_familys_placeholder(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"q": "What?", "a": "Noise.", "image": data_url(IMAGES[2])}])
    data = prepared(make_family(tmp_path / "model", "qwen3_vl"), path, "tokenizer.chat_template=chatml")
    assert f"user\n<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>What?<|im_end|>" in decoded(data)[0][0]


def seen(content):
    file = ImageFile.of_bytes(content, "a.png")
    image = decoding.decode(file)
    assert image.mode == "RGB" and decoding.checked_size(file) == image.size
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(format):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16, :8] = 255
    stored = {2: upright[:, ::-1], 3: upright[::-1, ::-1], 6: np.rot90(upright), 8: np.rot90(upright, -1)}
    stored |= {4: upright[::-1], 5: upright.swapaxes(0, 1), 7: upright[::-1, ::-1].swapaxes(0, 1)}
    for orientation, pixels in stored.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert abs(seen(png(Image.fromarray(pixels), format=format, exif=exif)) - upright).mean() < 3


def test_a_wrong_tag_beside_the_orientation_does_no_harm():
    """The resolution is stored as text, which Pillow reads but cannot write."""
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert seen(png(noise(0, (16, 8)), format="JPEG", exif=exif)).shape == (16, 8, 3)


def test_every_kind_of_pixel_gives_the_colours_that_a_person_sees():
    def colour(mode, value, **options):
        return seen(png(Image.new(mode, (8, 8), value), **options))[0, 0].tolist()

    assert colour("RGBA", (0, 0, 0, 0)) == colour("LA", (0, 0)) == colour("P", 0, transparency=0) == [255] * 3
    assert colour("RGBA", (255, 0, 0, 128)) == [255, 127, 127]
    assert colour("L", 90) == colour("I;16", 90 * 257) == colour("I;16B", 90 * 257, format="TIFF") == [90] * 3
    assert colour("F", 0.2, format="TIFF") == [51] * 3
    assert colour("1", 1) == [255] * 3
    assert colour("CMYK", (0, 255, 255, 0), format="JPEG") == pytest.approx([255, 0, 0], abs=2)
    wrong_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert colour("CMYK", (255, 0, 0, 0), format="TIFF", icc_profile=wrong_profile) == [0, 255, 255]
    assert colour("LAB", (255, 128, 128), format="TIFF") == pytest.approx([255] * 3, abs=2)


def test_what_is_not_one_whole_image_is_refused(monkeypatch):
    image = noise(0, (64, 64))
    refused = {
        "is damaged: image file is truncated": png(image, format="JPEG")[:1500],
        "is damaged": png(image)[:3000],
        "is an empty file": b"",
        "is not a JPEG, PNG": png(image, format="EPS"),
        "several pages": png(image, format="TIFF", save_all=True, append_images=[image]),
        "more than 80,000,000 pixels": png(Image.new("1", (9000, 9000))),
    }
    for words, content in refused.items():
        with pytest.raises(RowError, match=words):
            decoding.checked_size(ImageFile.of_bytes(content, "a.png"))
