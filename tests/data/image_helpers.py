"""Each family's tokenizer and processor settings without a model, and small images to show them."""

import base64
import importlib
import io
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests.data.helpers import config_of, make_tokenizer, sequences, source_of, trl_template
from tuner.core.images import VisionSpec
from tuner.data import prepare_data
from tuner.data.images import families

_TILES = {
    "tokens": {"image_token_id": "<image>"},
    "others": ["<end_of_utterance>", "<fake_token_around_image>", "<global-img>"],
    "config": {"scale_factor": 2, "vision_config": {"patch_size": 4}},
    "processor": {"size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 16}},
}
_QWEN = {
    "tokens": {
        "image_token_id": "<|image_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    "others": ["<|video_pad|>", "<think>", "</think>"],
    "processor": {"size": {"shortest_edge": 64, "longest_edge": 1024}, "patch_size": 4, "merge_size": 2},
}
FAMILIES = {
    "idefics3": _TILES | {"template": "smolvlm"},
    "smolvlm": _TILES | {"template": "smolvlm"},
    "qwen3_vl": _QWEN | {"template": "qwen3_vl"},
    "qwen3_5": _QWEN | {"template": "qwen3_5_nothink"},
    "gemma3": {
        "template": "gemma3",
        "tokens": {
            "image_token_id": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        "others": ["<start_of_turn>", "<end_of_turn>"],
        "config": {"mm_tokens_per_image": 4},
        "processor": {"size": {"height": 8, "width": 8}, "do_pan_and_scan": None},
    },
    "gemma4": {
        "template": "gemma4",
        "tokens": {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
        "others": ["<|turn>", "<turn|>", "<|channel>", "<channel|>"],
        "processor": {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    },
}
ONE_TILE = "vision.processor.do_image_splitting=false"


def make_family(folder, model_type="idefics3"):
    """The source of a model that has this family's tower."""
    family = FAMILIES[model_type]
    tokens = ["<s>", *family["tokens"].values(), *family["others"]]
    make_tokenizer(folder, trl_template(family["template"]), tokens, bos_token="<s>")
    (folder / "preprocessor_config.json").write_text(json.dumps(family["processor"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = family.get("config", {}) | {key: tokenizer.token_to_id(name) for key, name in family["tokens"].items()}
    vision = VisionSpec(model_type=model_type, image_token_id=config["image_token_id"], config=config)
    source = source_of(folder)
    return replace(source, architecture=replace(source.architecture, vision=vision))


def their_processor(source, monkeypatch, folder=None):
    """Its video and audio parts need libraries that we lack, and are left out."""
    from transformers import PreTrainedTokenizerFast, ProcessorMixin

    def load(dotted):
        module, _, name = dotted.rpartition(".")
        return getattr(importlib.import_module(f"transformers.models.{module}"), name)

    model_type, folder = source.architecture.vision.model_type, folder or source.folder
    monkeypatch.setattr(ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)
    names = {key.rpartition("_")[0]: name for key, name in FAMILIES[model_type]["tokens"].items()}
    if model_type == "gemma4":
        names |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source.folder, extra_special_tokens=names, pad_token="<s>")
    others = {
        "idefics3": {"image_seq_len": 4},
        "smolvlm": {"image_seq_len": 4, "video_processor": SimpleNamespace(num_frames=1, fps=1)},
        "gemma3": {"image_seq_length": 4},
        "gemma4": {"feature_extractor": None, "video_processor": None},
    }.get(model_type, {})
    if (folder / "processor_config.json").exists():
        others |= json.loads((folder / "processor_config.json").read_text())
    family = families.FAMILIES[model_type]
    return load(family.processor)(
        image_processor=load(family.image_processor).from_pretrained(folder),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
        **others,
    )


def their_inputs(processor, messages, images, **options):
    rendered = processor.apply_chat_template(messages, tokenize=False, **options)
    return processor(text=[rendered], images=[images], add_special_tokens=False, return_tensors="pt")


def prepared(source, path, *overrides, prepare=prepare_data):
    return prepare(config_of(source.folder, path, *overrides), source)


def noise(seed, size=(12, 9)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def png(image, **options):
    content = io.BytesIO()
    image.save(content, **{"format": "PNG"} | options)
    return content.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def write_images(folder, count):
    """As 0.png, 1.png and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        noise(number).save(folder / f"{number}.png")


def shown(data, name="train"):
    """For each sequence: its tokens, its mask, and each image's place and pixels."""
    return [
        (
            sequence.tokens.tolist(),
            sequence.loss_mask.tolist(),
            [
                (start, stop, picture.store.pixels(picture)["pixel_values"].numpy().tobytes())
                for picture, start, stop in sequence.images
            ],
        )
        for sequence in sequences(data, name)
    ]


def digests(data, name="train"):
    return [[span.picture.digest for span in sequence.images] for sequence in sequences(data, name)]
