"""A tiny SmolVLM with its tokenizer and processor, and transformers' way of asking it about image files."""

import json

from tests.data.helpers import make_tokenizer, trl_template
from tests.evaluation.answering import their_tokens
from tests.models import vision_zoo


def make_smolvlm(folder):
    folder = vision_zoo.make(folder, "idefics3")
    tokens = ["<end_of_utterance>", "<fake_token_around_image>", "<image>"]  # the last has vision_zoo's id
    make_tokenizer(folder, trl_template("smolvlm"), tokens)
    settings = {"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": 8}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": trl_template("smolvlm")}))
    return folder


def about(text, images=1):
    """A user's turn, with that many images before its text."""
    return {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


def end_tokens_of(model):
    ids = model.generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


class Transformers:
    """`settings` override those of the folder's processor."""

    def __init__(self, folder, **settings):
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        self.processor = AutoProcessor.from_pretrained(folder, **settings)

    def inputs(self, messages, images):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = dict(self.processor(text=text, images=images or None, return_tensors="pt"))
        del inputs["attention_mask"]
        return inputs.pop("input_ids")[0].tolist(), inputs

    def answer(self, messages, images, most):
        tokenizer, (prompt, pixels) = self.processor.tokenizer, self.inputs(messages, images)
        ends = [tokenizer.convert_tokens_to_ids("<end_of_utterance>"), *end_tokens_of(self.model)]
        return tokenizer.decode(their_tokens(self.model, prompt, most, ends, **pixels)).strip()
