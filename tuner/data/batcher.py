"""Any given rows into this rank's micro-batches. The sum of their gradients is the same however they are dealt."""

import logging
from collections.abc import Sequence

from tuner.config.schema import Config
from tuner.core.architecture import Architecture
from tuner.core.batch import Batch, Row
from tuner.core.devices import auto_micro_batch_tokens
from tuner.core.layer_spec import Feature
from tuner.core.prefixes import Paths, Sharing, Stretch, common_length
from tuner.core.ranks import rank
from tuner.data import load_balance

log = logging.getLogger("tuner")
_MICRO_BATCHES_PER_STAGE = 4  # keeps a pipeline's idle share under a fifth


class Batcher:
    """`dp_rank` and `dp_size` are those of the data-parallel axis, which a TP, CP or pipeline group shares."""

    def __init__(self, cfg: Config, architecture: Architecture, *, dp_rank: int, dp_size: int) -> None:
        if not 0 <= dp_rank < dp_size:
            raise ValueError(f"dp_rank is {dp_rank}, but must be below dp_size, {dp_size}. Is it the global rank?")
        self.architecture, self.dp_rank, self.dp_size = architecture, dp_rank, dp_size
        self._cfg = cfg
        self._sharing: Sharing | None = None
        if cfg.share_prefixes and architecture.supports(Feature.SHARED_PREFIXES):
            self._sharing = Sharing(architecture.long_from)

    def own_share(self, lengths: Sequence[int]) -> list[int]:
        """Which of a step's rows are this rank's, from the token counts of all. So a rank loads no other row."""
        return load_balance.deal(lengths, self.dp_size)[self.dp_rank]

    def micro_batches(self, rows: Sequence[Row]) -> list[Batch]:
        """Of this rank's rows."""
        cfg = self._cfg
        fewest = cfg.gradient_accumulation_steps or 1
        if cfg.pipeline_parallel_dim > 1:
            fewest = max(fewest, _MICRO_BATCHES_PER_STAGE * cfg.pipeline_parallel_dim)
        paths = self._paths(rows)
        prefix = common_length(paths) if paths and len(rows) > 1 else 0
        most_tokens = cfg.micro_batch_tokens or auto_micro_batch_tokens(cfg, self.architecture, prefix)
        parts = [part for row in rows for part in self._parts(row, most_tokens)]
        if len(parts) > len(rows):
            paths = self._paths(parts)
        groups = _group(parts, paths, most_tokens, cfg.batch_size, fewest)
        batches = [Batch.from_rows([parts[index] for index in group], self._sharing) for group in groups]
        if cfg.pipeline_parallel_dim > 1:
            return [batches[index] for index in load_balance.pipeline_order([len(each.tokens) for each in batches])]
        return batches

    def keep_rows_apart(self, reason: str) -> None:
        """From now on, compute no prefix once for several rows. The reason is logged."""
        if self._sharing and rank() == 0:
            log.info(f"Rows that begin alike are computed apart, because {reason}.")
        self._sharing = None

    def _paths(self, rows: Sequence[Row]) -> Paths | None:
        if self._sharing is None:
            return None
        return self._sharing.paths([sequence.inputs for row in rows for sequence in row.sequences])

    def _parts(self, row: Row, most_tokens: int) -> list[Row]:
        """The row; or if it is divisible and too large for a micro-batch, parts of it that fit, under its id."""
        if not row.divisible or _length(row) <= most_tokens:
            return [row]
        alone = [Row(row.id, [sequence]) for sequence in row.sequences]
        groups = _group(alone, self._paths(alone), most_tokens, most_rows=None, fewest=1)
        return [Row(row.id, [row.sequences[index] for index in group]) for group in groups]


def _length(row: Row) -> int:
    return sum(len(sequence.tokens) for sequence in row.sequences)


def _group(
    rows: Sequence[Row], paths: Paths | None, most_tokens: int, most_rows: int | None, fewest: int
) -> list[list[int]]:
    """Indices into `rows` for each micro-batch."""
    if not paths:
        return load_balance.micro_batches([_length(row) for row in rows], most_tokens, most_rows, fewest)
    row_of = [index for index, row in enumerate(rows) for _ in row.sequences]
    stretches: dict[int, list[Stretch]] = {}  # by row, in the paths' order
    for sequence, path in paths.items():
        stretches.setdefault(row_of[sequence], []).extend(path)
    order = list(stretches)
    groups = load_balance.sharing_micro_batches(list(stretches.values()), most_tokens, most_rows, fewest)
    return [sorted(order[index] for index in group) for group in groups]
