"""A model folder of a published shape with random weights, for benchmarks that have no network."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tuner.config.schema.training import ModelConfig
from tuner.models.builder import build_stage
from tuner.models.families import architecture_of
from tuner.models.hf_config import text_part
from tuner.models.hub import describe_model

_TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_TENSORS_PER_FILE = 18


def write_random_model(name: str, folder: Path, **config_changes: Any) -> Path:
    """`name` is the hub id of a bundled config's model, whose text part this writes. Each byte of text is one token."""
    folder.mkdir(parents=True, exist_ok=True)
    config = text_part(describe_model(ModelConfig(path=name))) | config_changes
    (folder / "config.json").write_text(json.dumps(config))
    shapes = [(key, p.shape) for key, p in build_stage(architecture_of(config, name)).named_parameters()]
    device, index = "cuda" if torch.cuda.is_available() else "cpu", {}
    torch.manual_seed(0)
    for start in range(0, len(shapes), _TENSORS_PER_FILE):
        file, tensors = f"model-{start:05}.safetensors", {}
        for key, shape in shapes[start : start + _TENSORS_PER_FILE]:
            values = torch.randn(shape, device=device) * 0.02 + (len(shape) == 1)
            tensors[key], index[key] = values.bfloat16().cpu(), file
        save_file(tensors, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    write_byte_tokenizer(folder)
    return folder


def write_byte_tokenizer(folder: Path, more_tokens: Sequence[str] = ()) -> None:
    """A token for each byte, then those that start and end a turn, then `more_tokens`."""
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", *more_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _TEMPLATE + _PROMPT}))
