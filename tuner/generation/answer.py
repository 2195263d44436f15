"""What a model answered. It imports no torch, so that a caller of `tuner.generate` needs none."""

from typing import NamedTuple


class Answer(NamedTuple):
    text: str
    tokens: list[int]  # without the one that ends it
    cut_off: bool  # by max_new_tokens, or by the model's length
