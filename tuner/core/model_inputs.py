"""One rank's part of a micro-batch, on its device: what a model's forward pass is given."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from tuner.core.batch import Batch
from tuner.core.decode_cache import DecodeCache
from tuner.core.mesh import Axis
from tuner.core.randomness import key_of, mix

if TYPE_CHECKING:
    from tuner.core.head import Head


class Spans(NamedTuple):
    """Who attends to whom. Each run of queries has a run of keys, which ends with the queries' own tokens."""

    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor  # cumulative lengths from 0, int32
    cu_seqlens_k: Tensor
    key_index: Tensor | None  # picks the runs of keys out of all context-parallel ranks' tokens; None: the queries'


class ModelInputs:
    """Not a dataclass, because FSDP would walk through one and copy it at every block."""

    score: Callable[["Head"], Tensor]  # the last stage returns what this makes of its Head
    step_key: int = 0  # from the seed and the step
    loss_scale: float = 1.0  # what the engine will multiply the objective's sum by
    holds_graph: bool = False  # other forward passes come before this one's backward pass
    cache: DecodeCache | None = None

    def __init__(
        self,
        *,
        batch: Batch,
        tokens: Tensor,
        position_ids: Tensor,
        sequence_ids: Tensor,
        spans: Spans,
        target_positions: Tensor,
        own_targets: Tensor,
        cp: Axis,
        sequence_parallel: Axis,
    ) -> None:
        self.batch = batch
        self.tokens = tokens
        self.position_ids = position_ids
        self.sequence_ids = sequence_ids
        self.spans = spans
        self.target_positions = target_positions  # of this rank's targets, in `tokens`
        self.own_targets = own_targets  # which of the batch's targets those are
        self.cp = cp
        self.sequence_parallel = sequence_parallel  # splits `tokens` further between blocks
        self.shared: dict[object, Any] = {}  # what blocks compute once for all, such as rotations

    def token_keys(self, name: str) -> Tensor:
        """A random key for each token, the same wherever and with whichever others the token is computed."""
        return mix(mix(key_of(self.step_key, name), self.sequence_ids), self.position_ids)
