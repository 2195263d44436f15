"""What a model answered. It imports no torch, so that a caller of `tuner.generate` needs none."""

from typing import NamedTuple


class Answer(NamedTuple):
    """What a model generated for one prompt.

    Attributes:
        text: The decoded answer.
        tokens: Its token ids, without the end token.
        cut_off: Whether it reached `max_new_tokens` or the model's length before it ended.
    """

    text: str
    tokens: list[int]  # without the one that ends it
    cut_off: bool  # by max_new_tokens, or by the model's length
