"""A micro-batch: one flat run of tokens, never padded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuner.core.images import ImageSpan, multi_axis_positions, token_identities
from tuner.core.prefixes import Paths, Sharing, Stretch, unshared_paths


class TokenSequence(NamedTuple):
    """One document. `id` names it within its data set, and keys its dropout."""

    id: int
    tokens: np.ndarray
    loss_mask: np.ndarray  # true where the model learns to produce that token
    images: Sequence[ImageSpan] = ()  # in order, by their places in `tokens`

    @property
    def inputs(self) -> np.ndarray:
        """The tokens before the last trained one. What follows them reaches no loss."""
        loss_mask = np.flatnonzero(self.loss_mask)
        return self.tokens[: loss_mask[-1] if len(loss_mask) else 0]

    @property
    def input_images(self) -> list[ImageSpan]:
        """The pictures among `inputs`."""
        length = len(self.inputs) if self.images else 0
        return [span for span in self.images if span.stop <= length]


def shared_paths(sequences: Sequence[TokenSequence], sharing: Sharing | None) -> Paths | None:
    """What the sequences' inputs have in common. Placeholders are the same tokens only for the same picture."""
    if sharing is None:
        return None
    return sharing.paths(token_identities([s.inputs for s in sequences], [s.input_images for s in sequences]))


class Row(NamedTuple):
    """What batch sizes count: one example or one pack. Its sequences never attend to each other."""

    id: int
    sequences: Sequence[TokenSequence]
    divisible: bool = False  # whether its sequences may go to different micro-batches, as a pair's may not


class Segment(NamedTuple):
    """A run of tokens that attends to itself and to its ancestors."""

    start: int
    length: int
    parent: int = -1  # index of an earlier segment, or -1
    sequence_id: int = -1


@dataclass(frozen=True)
class Batch:
    """A micro-batch on the host: one flat run of tokens without padding, and the targets that an objective scores.

    A target is a token that the model learns to produce, that is, one for which the loss mask is true.

    Attributes:
        tokens: The input ids, `[tokens]`. A prefix that several rows share is held once, so don't index this by row.
        position_ids: Each token's position in its sequence, `[tokens]`.
        target_tokens: The ids to predict, `[targets]`.
        target_count: The number of targets.
        row_ids: The index in the data set of each row.
        sequence_count: The number of sequences. A preference pair has two, and a pack has one for each document.
        columns: Extra tensors by name, each with a value for every target or for every sequence.
    """

    tokens: Tensor  # [tokens]
    position_ids: Tensor  # [tokens], from 0 in each sequence
    segments: tuple[Segment, ...]
    target_positions: Tensor  # [targets], index of the token whose output predicts the target
    target_tokens: Tensor  # [targets]
    target_sequences: Tensor  # [targets], from 0 to sequence_count - 1
    target_rows: Tensor  # [targets], index into row_ids
    row_ids: tuple[int, ...]
    sequence_count: int
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # extra values, for each target or sequence
    step_values: Mapping[str, float] = field(default_factory=dict)  # the same in all micro-batches of a step
    teacher_logits: Callable[[Tensor], Tensor] | None = None  # from n targets' indices to [n, vocabulary]
    token_uses: Tensor | None = None  # [tokens], how many sequences have each. None: one, since none is shared
    images: tuple[ImageSpan, ...] = ()  # in order, by their places in `tokens`; one in a shared prefix only once
    rope_positions: Tensor | None = None  # [tokens, 3], M-RoPE's, where a picture makes them differ from position_ids

    @property
    def target_count(self) -> int:
        return len(self.target_tokens)

    @staticmethod
    def from_rows(rows: Sequence[Row], sharing: Sharing | None = None) -> "Batch":
        """Lay rows end to end; with `sharing`, a common beginning only once. No rows give an empty batch."""
        sequences = [sequence for row in rows for sequence in row.sequences]
        inputs = [sequence.inputs for sequence in sequences]
        shared = shared_paths(sequences, sharing)
        paths = shared or unshared_paths(inputs)
        segments, slots = _laid_out(paths, [int(sequence.id) for sequence in sequences])
        own = [path[-1] for path in paths.values()]
        predictors = [np.flatnonzero(sequence.loss_mask[1:]) for sequence in sequences]
        row_of = [index for index, row in enumerate(rows) for _ in row.sequences]
        return Batch(
            tokens=_joined([inputs[owner][start:] for owner, start, _ in own]),
            position_ids=_joined([np.arange(start, stop) for _, start, stop in own]),
            segments=segments,
            target_positions=_joined([slots[number][each] for number, each in enumerate(predictors)]),
            target_tokens=_joined([s.tokens[each + 1] for s, each in zip(sequences, predictors, strict=True)]),
            target_sequences=_joined([np.full(len(each), number) for number, each in enumerate(predictors)]),
            target_rows=_joined([np.full(len(each), row) for row, each in zip(row_of, predictors, strict=True)]),
            row_ids=tuple(int(row.id) for row in rows),
            sequence_count=len(sequences),
            token_uses=_joined(list(slots.values())).bincount() if shared else None,
            images=_own_images(sequences, own, slots),
            rope_positions=_rope_positions(sequences, own),
        )


def _own_images(
    sequences: Sequence[TokenSequence], own: Sequence[Stretch], slots: Mapping[int, np.ndarray]
) -> tuple[ImageSpan, ...]:
    """Sequences share all of a picture's tokens or none, so each span lies within one sequence's own stretch."""
    return tuple(
        span.shifted(int(slots[owner][span.start]) - span.start)
        for owner, start, _ in own
        for span in sequences[owner].input_images
        if span.start >= start
    )


def _rope_positions(sequences: Sequence[TokenSequence], own: Sequence[Stretch]) -> Tensor | None:
    if not any(span.picture.grid for sequence in sequences for span in sequence.images):
        return None
    parts = [multi_axis_positions(stop, sequences[owner].input_images)[start:] for owner, start, stop in own]
    return torch.from_numpy(np.concatenate(parts))


def _laid_out(paths: Paths, ids: Sequence[int]) -> tuple[tuple[Segment, ...], dict[int, np.ndarray]]:
    """The segments, cut wherever another sequence branches off, and where each sequence's tokens lie."""
    stops: dict[int, set[int]] = {index: set() for index in paths}
    for path in paths.values():
        for owner, start, stop in path:
            if stop > start:
                stops[owner].add(stop)
    segments: list[Segment] = []
    ending_at: dict[tuple[int, int], int] = {}
    slots: dict[int, np.ndarray] = {}
    laid = 0
    for index, (*borrowed, own) in paths.items():
        parent, before = -1, np.empty(0, np.int64)
        if last := next((s for s in reversed(borrowed) if s.stop > s.start), None):
            parent, before = ending_at[last.owner, last.stop], slots[last.owner][: last.stop]
        slots[index] = np.concatenate([before, laid + np.arange(own.stop - own.start)])
        for start, stop in pairwise([own.start, *sorted(stops[index])]):
            segments.append(Segment(laid, stop - start, parent, ids[index]))
            parent = ending_at[index, stop] = len(segments) - 1
            laid += stop - start
    return tuple(segments), slots


def _joined(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64))
