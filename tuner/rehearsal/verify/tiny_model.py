"""A small random model that divides among ranks as the real one does, and rows for it to train on."""

import json
import math
import random
import re
import string
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

from tuner.assembly.build import build_meta_model
from tuner.config.layout import Layout
from tuner.core.layer_spec import default_units
from tuner.core.model_source import ModelSource
from tuner.data.chat.bundled_templates import bundled_source
from tuner.models.hf_config import text_part, without_quantization
from tuner.models.vision.stand_ins import with_small_tower
from tuner.rehearsal.job import source_of

ROW_TOKENS = 128
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE_TOKENS = 21  # what ChatML puts around one exchange, at a token a byte
_FEWEST_TOKENS = 300  # the bytes, and the special tokens


class _Shrinker:
    """Small sizes that divide among a layout's ranks as the real ones do."""

    window = 16  # shorter than the rows, so that a sliding window shows

    def __init__(self, layout: Layout) -> None:
        self._tp, self._ranks = layout.tp, layout.tp * layout.dp_shard * layout.cp

    def size(self, real: int, at_least: int, step: int = 1) -> int:
        return smallest_like(real, at_least, math.lcm(self._ranks, step))

    def width(self, real: int, at_least: int) -> int:
        """TP deals a width out in blocks, whose number must leave the same remainder too."""
        candidates = range(self.size(real, at_least), real + 1, self._ranks)
        return next(each for each in candidates if (default_units(each) - default_units(real)) % self._tp == 0)


def layers_needed(source: ModelSource, text: str) -> int:
    """How many first layers hold one of each kind, and one for each pattern such as `layers.12` in the text."""
    numbers = range(source.architecture.num_layers)
    named = [
        next((number for number in numbers if fnmatchcase(str(number), pattern)), 0)
        for pattern in re.findall(r"layers\.([\d*?\[\]!-]+)", text)
    ]
    kinds = [each.index(kind) for each in [source.architecture.layers, *_per_layer(source).values()] for kind in each]
    return 1 + max([0, *named, *kinds])


def shrunk(
    source: ModelSource, layout: Layout, fewest_layers: int, vocab_size: int = 0, images: bool = False
) -> dict[str, Any]:
    """A config.json with the same heads and tying. Each size leaves the real one's remainder among the ranks."""
    real, shrinker = source.architecture, _Shrinker(layout)
    layers = smallest_like(real.num_layers, max(2, fewest_layers, layout.stage_count), layout.stage_count)
    vocab_size = vocab_size or shrinker.width(max(real.vocab_size, _FEWEST_TOKENS), _FEWEST_TOKENS)
    text = _text_part(source) | {key: each[:layers] for key, each in _per_layer(source).items()}
    text = {key: value for key, value in text.items() if not key.endswith("_token_id")}
    text |= {"num_hidden_layers": layers, "vocab_size": vocab_size, "eos_token_id": vocab_size - 1}
    text = real.shrunk_config(text, shrinker)
    config = without_quantization({**source.config, "text_config": text} if source.config.get("text_config") else text)
    return with_small_tower(config, real.vision) if images and real.vision else config


def smallest_like(size: int, at_least: int, modulus: int) -> int:
    """The least number from `at_least` up with the remainder of `size`, or `size` itself if that is less."""
    return min(size, at_least + (size - at_least) % modulus)


def write_model(config: Mapping[str, Any], folder: Path, seed: int = 0, images: bool = False) -> None:
    """A Hugging Face folder. Norms and biases are random too, so that losing one shows."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    source, generator, weights = source_of(config, str(folder)), torch.Generator().manual_seed(seed), {}
    model = build_meta_model(source)
    if images and source.architecture.vision:
        model.add_tower()
    for name, parameter in [*model.named_parameters(), *model.stored_buffers().items()]:
        noise = torch.randn(parameter.shape, generator=generator)
        is_matrix, (owner, _, key) = parameter.ndim > 1, name.rpartition(".")
        module = model.get_submodule(owner)
        # Every norm scales by about 1, also one that adds 1 itself. Larger scales magnify rounding past the limits.
        centre = 1 - getattr(module, "offset", 0) if name.endswith("weight") else 0
        weights[name] = noise * parameter.shape[-1] ** -0.5 if is_matrix else 0.1 * noise + centre
        if usual := getattr(module, "usual_values", {}).get(key):  # a factor far from its own would magnify rounding
            weights[name] = usual * (1 + 0.1 * noise)
        if parameter.ndim == 2 and key == "weight" and getattr(module, "transposed", False):  # as GPT-2's are
            weights[name] = weights[name].T.contiguous()
    save_file(weights, folder / "model.safetensors")
    _write_tokenizer(source.architecture.vocab_size, folder)


def write_rows(path: Path, count: int, *, packed: bool = False, pairs: bool = False, labels: bool = False) -> None:
    """Conversations of uneven length that make `count` rows: single ones, packs, pairs or labelled ones."""
    rng = random.Random(path.name)
    # No two long ones fit in a pack, and a short one fits beside any of them.
    long = [rng.randint(ROW_TOKENS // 2 + 1, ROW_TOKENS * 3 // 4) for _ in range(count)]
    short = [rng.randint(_TEMPLATE_TOKENS + 4, ROW_TOKENS // 4) for _ in range(count)]
    lengths = long + short if packed else rng.sample(long + short, count)
    with path.open("w") as file:
        for length in lengths:
            text = "".join(rng.choices(string.ascii_letters + string.digits, k=length - _TEMPLATE_TOKENS))
            cut = rng.randint(1, len(text) - 1)
            messages = [{"role": "user", "content": text[:cut]}, {"role": "assistant", "content": text[cut:]}]
            other = {"role": "assistant", "content": "-" + text[: rng.randrange(len(text) - cut)]}
            pair = {"prompt": messages[:1], "chosen": messages[1:], "rejected": [other]}
            single = {"messages": messages, **({"label": rng.random() < 0.5} if labels else {})}
            print(json.dumps(pair if pairs else single), file=file)


def arbitrary_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It tells most completions apart, and any other token changes it."""
    return [sum(tokens) % 101 / 100 for tokens in completion_ids]


def _text_part(source: ModelSource) -> dict[str, Any]:
    return dict(text_part(source.config))


def _per_layer(source: ModelSource) -> dict[str, list[Any]]:
    return {
        key: value
        for key, value in _text_part(source).items()
        if "layer" in key and isinstance(value, list) and len(value) == source.architecture.num_layers
    }


def _write_tokenizer(vocab_size: int, folder: Path) -> None:
    """A token a byte, spread over the whole vocabulary so that every TP rank's range is used."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"unused{index}" for index in range(vocab_size - len(pieces) - len(_SPECIAL_TOKENS))]
    random.Random(0).shuffle(pieces)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": _SPECIAL_TOKENS[-1], "chat_template": bundled_source("chatml", add_bos=False)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
