"""What one trace of one rank has measured."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tuner.config.schema.data import RowKind


@dataclass
class Trace:
    peaks: dict[Hashable, Counter[str]]  # bytes by part, at the peak of each moment of a step
    host_bytes: int = 0  # offloaded
    blocks: int = 0  # that were traced
    blocks_by_rank: Sequence[int] = ()  # of the whole model, on each rank of a pipeline
    row_kind: RowKind = "single"  # that the recipe asked for
    micro_batches: int = 0
    traced_micro_batches: int = 0
    micro_batch_tokens: int = 0
    trained_parameters: int = 0  # this and the rest: of the whole model
    trained_bytes: int = 0
    weight_bytes: int = 0
    largest_tensor: int = 0  # values
    state_bytes_per_value: float = 0.0  # the optimizer's, in a block
