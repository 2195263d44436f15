"""From a conversation's images to their placeholders in its text, and from those to their places among its tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.data.chat.loss_mask import Marked
from tuner.data.images.processor import ImageLayout
from tuner.data.notes import RowError


def expanded(sequences: Sequence[Any], placeholder: str, layouts: Sequence[ImageLayout]) -> list[Any]:
    """A conversation's sequences, in whose `text` each image has all its tokens, as the model's processor writes them.

    That comes before tokenising, because an image's text may begin or end with newlines that join their neighbours.
    A sequence that ends at an earlier answer has only the first of the images.
    """
    counts = [sequence.text.count(placeholder) for sequence in sequences]
    if max(counts) != len(layouts):
        raise RowError(
            f"The row has {len(layouts)} images, and the chat template shows {max(counts)}. Put them in the user's "
            "messages, before the last answer."
        )
    return [_expanded(sequence, placeholder, layouts) for sequence in sequences]


def _expanded(sequence: Any, placeholder: str, layouts: Sequence[ImageLayout]) -> Any:
    first, *after = sequence.text.split(placeholder)
    text = first + "".join(layout.text + piece for layout, piece in zip(layouts, after, strict=False))
    if not isinstance(sequence, Marked):  # a prompt, in which nothing is trained
        return sequence._replace(text=text)
    old_starts, growth, images, at = [], [0], [], len(first)
    for layout, piece in zip(layouts, after, strict=False):
        old_starts.append(at)
        images.append((at + growth[-1], at + growth[-1] + len(layout.text)))
        growth.append(growth[-1] + len(layout.text) - len(placeholder))
        at += len(placeholder) + len(piece)

    def moved(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [
            (start + growth[bisect_left(old_starts, start)], end + growth[bisect_left(old_starts, end)])
            for start, end in spans
        ]

    # `train_on_input` must not teach the model to write an image's tokens.
    return Marked(text, moved(sequence.answers), moved(sequence.withheld) + images)


def find_spans(tokens: np.ndarray, token_id: int, counts: Sequence[int]) -> tuple[list[tuple[int, int]], int]:
    """The start and stop of each whole image, and how many tokens come before an image that was cut through.

    `counts` has each image's number of placeholders. Text that spells one was escaped, and so is not among them.
    """
    places = np.flatnonzero(tokens == token_id)
    spans, done = [], 0
    for count in counts:
        if done + count > len(places):
            break
        spans.append((int(places[done]), int(places[done + count - 1]) + 1))
        done += count
    return spans, int(places[done]) if done < len(places) else len(tokens)
