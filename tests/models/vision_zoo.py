"""A tiny model of each family that sees, rows with random pictures for it, and transformers' way of taking those."""

import json
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from tests.models import zoo
from tests.support.parity import plain_training

IMAGE = 261  # the placeholder
_QWEN_TOWER = zoo.QWEN35_TOWER | {"depth": 2, "num_position_embeddings": 9, "initializer_range": 0.2}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [4, 2, 2]}
_QWEN3_VL = {
    # The third features join past a pipeline's cut. Without a fourth layer, no target would see them.
    "text_config": zoo.SIZES | {"num_hidden_layers": 4, "head_dim": 16, "rope_parameters": _QWEN_ROPE},
    "vision_config": _QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]},
    "image_token_id": IMAGE,
}
_QWEN35_ROPE = {"head_dim": 32, "rope_parameters": _QWEN_ROPE | {"mrope_section": [2, 1, 1]}}
_QWEN35 = {"vision_config": _QWEN_TOWER, "image_token_id": IMAGE}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SIGLIP = zoo.TOWER | {"image_size": 12, "patch_size": 2, "vision_use_head": False}
_GEMMA4_TOWER = zoo.GEMMA4_TOWER | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 8}
_GEMMA4_TOWER |= {"initializer_range": 0.1}
MODELS = {
    "idefics3": ("idefics3", zoo.SMOLVLM | {"image_token_id": IMAGE}),
    "smolvlm": ("smolvlm", zoo.SMOLVLM | {"image_token_id": IMAGE, "tie_word_embeddings": True}),
    "qwen3-vl": ("qwen3_vl", _QWEN3_VL),
    "qwen3-vl-moe": ("qwen3_vl_moe", _QWEN3_VL | {"text_config": _QWEN3_VL["text_config"] | _EXPERTS}),
    "qwen3.5": ("qwen3_5", _QWEN35 | {"text_config": zoo.QWEN35 | _QWEN35_ROPE}),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN35 | {"text_config": zoo.QWEN35_MOE | _QWEN35_ROPE}),
    # A picture has more tokens than the window.
    "gemma3": (
        "gemma3",
        {"text_config": zoo.GEMMA3, "vision_config": _SIGLIP, "mm_tokens_per_image": 9, "image_token_index": IMAGE},
    ),
    "gemma4": (
        "gemma4",
        {
            "text_config": zoo.GEMMA4 | {"use_bidirectional_attention": "vision"},
            "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True, "standardize": True},
            "image_token_id": IMAGE,
        },
    ),
    "gemma4-causal": (
        "gemma4",
        {
            "text_config": zoo.GEMMA4 | {"initializer_range": 0.05},  # at 0.1, its second step magnifies rounding
            "vision_config": _GEMMA4_TOWER,
            "image_token_id": IMAGE,
        },
    ),
}


def make(folder, name, **settings):
    """Gemma 3's projector would start at zero and hide its tower, and Gemma 4's bounds would clip nothing."""
    zoo.make(folder, *MODELS[name], **settings)
    generator, changes = torch.Generator().manual_seed(0), {}
    for key, tensor in zoo.stored_tensors(folder).items():
        if key.endswith(("mm_input_projection_weight", "position_embedding_table", "modality_projection.proj.weight")):
            changes[key] = 0.3 * torch.randn(tensor.shape, generator=generator)
        elif key.endswith(("put_min", "put_max")):
            changes[key] = torch.tensor(1.5 if key.endswith("max") else -1.5)
    return zoo.with_tensors(folder, folder.with_name(f"{folder.name}-whole"), changes)


def folders_of(tmp_path_factory):
    return cache(lambda name: make(tmp_path_factory.mktemp(name), name))


@dataclass
class Store:
    """Random pixels, in the form of the family's image processor. A picture's number decides its shape and values."""

    model_type: str
    encoded: int = 0

    def picture(self, number):
        """With its tokens, from the first placeholder to the last."""
        from tuner.core.images import Picture

        rows, columns = self._grid(number)
        if self.model_type in ("idefics3", "smolvlm", "gemma3"):  # two tiles or crops, with a word in between
            tile = [IMAGE] * (9 if self.model_type == "gemma3" else 4)
            tokens = [*tile, 7, *tile] if number % 2 else tile
        else:
            tokens = [IMAGE] * (rows * columns)
        return Picture(str(number), self, (rows, columns) if "qwen" in self.model_type else None), tokens

    def expect(self, pictures):
        pass

    def pixels(self, picture):
        number = int(picture.digest)
        random = partial(torch.rand, generator=torch.Generator().manual_seed(number))
        (rows, columns), tiles = self._grid(number), 1 + number % 2
        if self.model_type in ("idefics3", "smolvlm"):
            mask = torch.ones(1, tiles, 8, 8, dtype=torch.long)
            mask[:, -1, 5:] = number < 3  # padding
            return {"pixel_values": random(1, tiles, 3, 8, 8), "pixel_attention_mask": mask}
        if self.model_type == "gemma3":
            return {"pixel_values": random(tiles, 3, 12, 12)}
        if self.model_type == "gemma4":
            places = torch.cartesian_prod(torch.arange(2 * rows), torch.arange(2 * columns)).flip(1)
            padded = torch.nn.functional.pad(places, (0, 0, 0, 36 - len(places)), value=-1)
            return {"pixel_values": random(1, 36, 12), "image_position_ids": padded[None]}
        grid = torch.tensor([[1, 2 * rows, 2 * columns]])
        return {"pixel_values": random(4 * rows * columns, 24), "image_grid_thw": grid}

    def features(self, picture, encoder):
        self.encoded += 1
        return encoder.encode(self.pixels(picture))

    def _grid(self, number):
        return (2, 4) if number % 2 else (3, 2)


def store_of(folder):
    return Store(json.loads((folder / "config.json").read_text())["model_type"])


def sequence_of(store, number, *parts):
    """Each part is a picture's number, or a list of tokens. The last is the answer."""
    from tuner.core.batch import TokenSequence
    from tuner.core.images import ImageSpan

    tokens, spans = [], []
    for part in parts:
        if isinstance(part, int):
            picture, part = store.picture(part)
            spans.append(ImageSpan(picture, len(tokens), len(tokens) + len(part)))
        tokens += part
    return TokenSequence(number, np.array(tokens), np.arange(len(tokens)) >= len(tokens) - len(parts[-1]), tuple(spans))


def steps_for(store):
    """On one rank, each two rows are a micro-batch. On two, every second row is the second rank's."""
    from tuner.core.batch import Row

    rng = np.random.default_rng(0)
    opening, question, answer, *text = (rng.integers(0, 256, length).tolist() for length in (3, 4, 3, 6, 2, 5, 9))
    steps = [
        [
            [(opening, 0, question, answer)],
            [(opening, 2, question, answer)],  # the same tokens, and another picture
            [(opening, 0, text[0], text[1])],  # the same picture, and another question
            [(opening, 0, text[1], 1, question, text[2])],  # a second picture, after a shared one
            [(text[3], text[0]), (3, text[1], answer), (text[0], 3, question, text[1])],  # a pack
        ],
        [[(opening, 1, question, answer)], [(text[2], text[3])]],  # a second rank has only text
        [[(text[0], answer)]],  # every rank has
    ]
    numbers = iter(range(100))
    return [
        [Row(next(numbers), [sequence_of(store, next(numbers), *parts) for parts in row]) for row in step]
        for step in steps
    ]


def image_inputs(sequence):
    """What transformers' processor would give beside the tokens."""
    if not sequence.images:
        return {}
    store = sequence.images[0].picture.store
    pixels = [store.pixels(span.picture) for span in sequence.images]
    has_tiles = store.model_type in ("idefics3", "smolvlm")
    inputs = {key: torch.cat([each[key] for each in pixels], dim=int(has_tiles)) for key in pixels[0]}
    types = torch.tensor(sequence.tokens == IMAGE).long()[None]
    return inputs | {"gemma3": {"token_type_ids": types}}.get(
        store.model_type, {} if has_tiles else {"mm_token_type_ids": types}
    )


def is_projector(name):
    return any(word in name for word in ("connector", "merger", "multi_modal_projector", "embed_vision"))


def is_vision(name):
    return "vision" in name or "visual" in name or is_projector(name)


def is_key_bias(name):
    """A softmax ignores what is added to all its scores, so a tower's key bias gets only rounding for a gradient."""
    return is_vision(name) and name.endswith("k_proj.bias")


def their_training(folder, train="none", steps=None):
    def freeze(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not is_vision(name) or train == "all" or (train != "none" and is_projector(name)))

    training = plain_training(folder, steps or steps_for(store_of(folder)), change=freeze, image_inputs=image_inputs)
    training.weights = in_our_names(training.weights)
    for step in training.steps:
        step.gradients = in_our_names(step.gradients)
    return training


def in_our_names(tensors):
    return {name.replace("language_model.", "").replace("text_model.", ""): each for name, each in tensors.items()}


def add_tower(model):
    model.add_tower()


WITH_TOWER = {"change": add_tower}
