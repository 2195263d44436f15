"""Context parallelism, and each rank's part of a micro-batch.

Every segment is cut into 2 x cp pieces, and a rank takes one early and one late piece, which evens out causal
attention's work for any mix of document lengths. Attention gathers keys and values from all ranks in each block. A
recurrent layer trades the split of tokens for one of heads.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.mesh import Axis, Mesh
from tuner.core.model_inputs import ModelInputs, PassContext, Spans
from tuner.core.stage import Stages


class Piece(NamedTuple):
    segment: int
    start: int  # in the batch's tokens
    stop: int


def apply_context_parallel(stages: Stages, mesh: Mesh) -> None:
    """Let the ranks of a context-parallel group split each micro-batch's tokens.

    The model itself needs no change, so this only records that the recipe allows context parallelism.
    """
    stages.record("apply_context_parallel")


def deal_pieces(batch: Batch, ranks: int) -> list[list[Piece]]:
    """Each rank's pieces, in order."""
    if ranks == 1:
        return [[Piece(index, s.start, s.start + s.length) for index, s in enumerate(batch.segments)]]
    dealt: list[list[Piece]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index, segment in enumerate(batch.segments):
        cuts = [segment.start + segment.length * i // (2 * ranks) for i in range(2 * ranks + 1)]
        pieces = [Piece(index, cuts[i], cuts[i + 1]) for i in range(2 * ranks)]
        pairs = sorted(([pieces[i], pieces[-1 - i]] for i in range(ranks)), key=_length, reverse=True)
        # The odd tokens go to the ranks that have the fewest.
        for rank, pair in zip(sorted(range(ranks), key=loads.__getitem__), pairs, strict=True):
            dealt[rank] += [piece for piece in pair if piece.stop > piece.start]
            loads[rank] += _length(pair)
    return dealt


def make_inputs(batch: Batch, mesh: Mesh, context: PassContext | None = None) -> ModelInputs:
    """This rank's tokens, with padding so that every collective has equal, non-empty parts. Padding has no target."""
    sequence_parallel = mesh.tp if mesh.layout.sequence_parallel else Axis()
    dealt = deal_pieces(batch, mesh.cp.size)
    length = -(-max(1, *map(_length, dealt)) // sequence_parallel.size) * sequence_parallel.size
    slots = np.empty(len(batch.tokens), np.int64)  # where each token is, among all ranks' tokens end to end
    for rank, pieces in enumerate(dealt):
        slots[_indices(pieces)] = rank * length + np.arange(_length(pieces))

    pieces, first_slot = dealt[mesh.cp.rank], mesh.cp.rank * length
    own, padding = _indices(pieces), length - _length(pieces)
    sequence_ids = np.repeat(
        [batch.segments[p.segment].sequence_id for p in pieces], [p.stop - p.start for p in pieces]
    )
    target_slots = slots[batch.target_positions.numpy()] - first_slot
    own_targets = np.flatnonzero((target_slots >= 0) & (target_slots < length))

    def put(values: np.ndarray, padding: int = 0) -> Tensor:
        return _to_device(np.pad(values.astype(np.int64), (0, padding)), mesh.device)

    rope_positions = None
    if batch.rope_positions is not None:
        rope_positions = _to_device(np.pad(batch.rope_positions.numpy()[own], ((0, padding), (0, 0))), mesh.device)
    token_uses = None
    if context and context.routing:
        token_uses = put(np.ones(len(own)) if batch.token_uses is None else batch.token_uses.numpy()[own], padding)
    return ModelInputs(
        batch=batch,
        context=context or PassContext(),
        tokens=put(batch.tokens.numpy()[own], padding),
        position_ids=put(batch.position_ids.numpy()[own], padding),
        sequence_ids=put(sequence_ids, padding),
        token_uses=token_uses,
        spans=_spans(batch, pieces, slots, range(first_slot + length - padding, first_slot + length), mesh),
        target_positions=put(target_slots[own_targets]),
        own_targets=put(own_targets),
        cp=mesh.cp,
        sequence_parallel=sequence_parallel,
        slots=slots,
        rope_positions=rope_positions,
        batch_order=put(_with_unused(slots, mesh.cp.size * length)) if mesh.cp.size > 1 else None,
    )


def _with_unused(slots: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([slots, np.setdiff1d(np.arange(count), slots, assume_unique=True)])


def _spans(batch: Batch, pieces: list[Piece], slots: np.ndarray, padding: range, mesh: Mesh) -> Spans:
    query_lengths: list[int] = []
    ends: list[Piece] = []  # the last piece of each span
    for piece in pieces:
        if ends and _continues(batch, ends[-1], piece):
            query_lengths[-1] += piece.stop - piece.start
            ends[-1] = piece
        else:
            query_lengths.append(piece.stop - piece.start)
            ends.append(piece)
    if padding:  # a span of its own
        query_lengths.append(len(padding))
    key_lengths, key_index = query_lengths, None
    if mesh.cp.size > 1 or any(segment.parent >= 0 for segment in batch.segments):
        keys = [slots[_indices(_history(batch, piece))] for piece in ends]
        if padding:
            keys.append(np.array(padding))
        key_lengths, key_index = [len(run) for run in keys], _to_device(np.concatenate(keys), mesh.device)
    return Spans.of(query_lengths, key_lengths, mesh.device, key_index)


def _continues(batch: Batch, before: Piece, piece: Piece) -> bool:
    """Whether one span can hold both. A sequence is cut where others branch off, but needs no more calls for that."""
    segment = batch.segments[piece.segment]
    return before.stop == piece.start == segment.start and segment.parent == before.segment


def _history(batch: Batch, piece: Piece) -> list[Piece]:
    """All that a piece attends to, oldest first."""
    segment = batch.segments[piece.segment]
    history = [Piece(piece.segment, segment.start, piece.stop)]
    while (parent := segment.parent) >= 0:
        segment = batch.segments[parent]
        history.append(Piece(parent, segment.start, segment.start + segment.length))
    return history[::-1]


def _length(pieces: list[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def _indices(pieces: list[Piece]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(np.arange(piece.start, piece.stop) for piece in pieces)])


def _to_device(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)
