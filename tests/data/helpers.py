"""Ways to prepare rows without a model, and to read the result back as text."""

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.support.tiny import CHATML, write_tokenizer
from tuner.config import load_config
from tuner.core.model_source import ModelSource
from tuner.data import prepare_data
from tuner.errors import UserError
from tuner.models.families import architecture_of

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name"}},
            "required": ["city"],
        },
    },
}


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments, name="weather"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def trl_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


def make_tokenizer(folder, template=CHATML, tokens=(), **settings):
    """A token a byte, with these special tokens and these entries in tokenizer_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def tokenizer_for(folder, name):
    """One of trl's templates, with whatever looks like a marker in it as a special token."""
    template = trl_template(name)
    markers = sorted(set(re.findall(r"<[/|\uff5c]?[\w\u2581]+[|\uff5c]?>", template)))
    return make_tokenizer(folder, template, ["<s>", "</s>", *markers], bos_token="<s>", eos_token="</s>")


def source_of(folder, max_positions=4096):
    sizes = dict.fromkeys(
        ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"], 8
    )
    config = {"model_type": "llama", "max_position_embeddings": max_positions, "tie_word_embeddings": True}
    architecture = architecture_of(sizes | config, str(folder))
    return ModelSource(
        name=str(folder), revision=None, folder=Path(folder), config={}, generation_config={}, architecture=architecture
    )


def config_of(model, path, *overrides):
    dataset = [] if path is None else [f"dataset.path={json.dumps(str(path))}"]
    return load_config(None, [f"model.path={model}", "output_dir=unused", "device=cpu", *dataset, *overrides])


def prepare(model, path, *overrides, max_positions=4096):
    return prepare_data(config_of(model, path, *overrides), source_of(model, max_positions))


def refusal(model, path, *overrides):
    with pytest.raises(UserError) as refused:
        prepare(model, path, *overrides)
    return str(refused.value)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(path, *conversations, **columns):
    return write_rows(path, [{"messages": messages, **columns} for messages in conversations])


def sequences(data, name="train"):
    split = data.splits[name]
    return [sequence for row in range(len(split)) for sequence in split.row(row).sequences]


def decoded(data, name="train"):
    """Each sequence's text, and its runs of trained text."""
    tokenizer = Tokenizer.from_buffer(data.tokenizer_files.files["tokenizer.json"])
    found = []
    for sequence in sequences(data, name):
        runs = groupby(zip(sequence.tokens.tolist(), sequence.loss_mask, strict=True), key=lambda pair: pair[1])
        trained = [[token for token, _ in run] for is_trained, run in runs if is_trained]
        text, *answers = (
            tokenizer.decode(ids, skip_special_tokens=False) for ids in [sequence.tokens.tolist(), *trained]
        )
        found.append((text, answers))
    return found


def answers(data, name="train"):
    return [answer for _, trained in decoded(data, name) for answer in trained]


def chatml(*exchanges, system=None):
    """What `decoded` gives for these questions and answers under the tiny model's template."""
    text = "" if system is None else f"<|im_start|>system\n{system}<|im_end|>\n"
    for question, answer in exchanges:
        text += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
    return text, [f"{answer}<|im_end|>" for _, answer in exchanges]
