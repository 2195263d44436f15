"""One rank's part of a micro-batch, on its device: what a model's forward pass is given."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.decode_cache import DecodeCache
from tuner.core.mesh import Axis
from tuner.core.randomness import key_of, mix
from tuner.core.routing import RoutingLog


class Spans(NamedTuple):
    """Who attends to whom. Each run of queries has a run of keys, which ends with the queries' own tokens."""

    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor  # cumulative lengths from 0, int32
    cu_seqlens_k: Tensor
    key_index: Tensor | None  # picks the runs of keys out of all context-parallel ranks' tokens; None: the queries'

    @staticmethod
    def of(
        query_lengths: list[int], key_lengths: list[int], device: torch.device, key_index: Tensor | None = None
    ) -> "Spans":
        """Equal lengths share one tensor, by which kernels recognise self-attention without reading it."""

        def cumulative(lengths: list[int]) -> Tensor:
            return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)

        cu_seqlens_q = cumulative(query_lengths)
        cu_seqlens_k = cu_seqlens_q if key_lengths == query_lengths else cumulative(key_lengths)
        return Spans(query_lengths, key_lengths, cu_seqlens_q, cu_seqlens_k, key_index)

    def in_groups(self, max_keys: float) -> list["Spans"]:
        """Consecutive spans together, with at most `max_keys` keys in a group of several. It needs a `key_index`."""
        assert self.key_index is not None
        groups, start, first_key, keys = [], 0, 0, 0
        for stop, length in enumerate(self.key_lengths, 1):
            keys += length
            if stop == len(self.key_lengths) or keys + self.key_lengths[stop] > max_keys:
                index = self.key_index[first_key : first_key + keys]
                lengths = self.query_lengths[start:stop], self.key_lengths[start:stop]
                groups.append(Spans.of(*lengths, self.cu_seqlens_q.device, index))
                start, first_key, keys = stop, first_key + keys, 0
        return groups


@dataclass(frozen=True, kw_only=True)
class PassContext:
    """What a forward pass needs to know besides its tokens."""

    step_key: int = 0  # from the seed and the step; it keys dropout
    loss_scale: float = 1.0  # what the engine will multiply the objective's sum by
    holds_graph: bool = False  # other forward passes come before this one's backward pass
    routing: RoutingLog | None = None  # when training a model with experts: where its routers report
    cache: DecodeCache | None = None  # when generating: what earlier passes computed
    sequence_lengths: Sequence[int] | None = None  # when generating: by segment, the length of its whole sequence
    # Copied from the host once for all the passes of this context, because a CUDA graph can't repeat such a copy.
    constants: dict[object, Any] = field(default_factory=dict, init=False, compare=False)


class ModelInputs:
    """Complete once it is made. Not a dataclass, because FSDP would walk through one and copy it at every block."""

    def __init__(
        self,
        *,
        batch: Batch,
        context: PassContext,
        tokens: Tensor,
        position_ids: Tensor,
        sequence_ids: Tensor,
        token_uses: Tensor | None,
        spans: Spans,
        target_positions: Tensor,
        own_targets: Tensor,
        cp: Axis,
        sequence_parallel: Axis,
        slots: np.ndarray,
        batch_order: Tensor | None = None,
        rope_positions: Tensor | None = None,
    ) -> None:
        self.batch = batch  # all of the micro-batch, on the host
        self.context = context
        self.tokens = tokens  # [tokens]: this CP rank's, and then any padding
        self.position_ids = position_ids  # [tokens]
        self.rope_positions = rope_positions  # [tokens, 3], M-RoPE's. None: `position_ids` on every axis
        self.sequence_ids = sequence_ids  # [tokens]
        self.token_uses = token_uses  # [tokens], with `context.routing`: how many sequences have each; 0 for padding
        self.spans = spans
        self.target_positions = target_positions  # [own targets], where this rank's targets are predicted in `tokens`
        self.own_targets = own_targets  # [own targets], which of the batch's targets those are
        self.cp = cp
        self.sequence_parallel = sequence_parallel  # splits `tokens` further between blocks
        self.slots = slots  # on the host: where each of the batch's tokens is, in all CP ranks' `tokens` end to end
        # Under CP, it picks the batch's tokens and then the padding out of all ranks' `tokens` end to end.
        self.batch_order = batch_order
        self.shared: dict[object, Any] = {}  # what blocks compute once for all, such as rotations

    def with_tokens(self, tokens: Tensor, position_ids: Tensor, sequence_ids: Tensor) -> "ModelInputs":
        """A copy for modules that see other tokens than the whole pass does, such as one row's."""
        other = copy.copy(self)
        other.tokens, other.position_ids, other.sequence_ids = tokens, position_ids, sequence_ids
        return other

    def token_keys(self, name: str) -> Tensor:
        """A random key for each token, [tokens]: the same wherever and with whichever others the token is computed."""
        return mix(mix(key_of(self.context.step_key, name), self.sequence_ids), self.position_ids)
