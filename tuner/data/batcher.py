"""Any given rows into this rank's micro-batches. The sum of their gradients is the same however they are dealt."""

import logging
from collections.abc import Callable, Sequence

from tuner.config.schema import Config
from tuner.core.architecture import Architecture
from tuner.core.batch import Batch, Row, shared_paths
from tuner.core.devices import auto_micro_batch_tokens, cpu_micro_batch_tokens
from tuner.core.layer_spec import Feature
from tuner.core.prefixes import Paths, Sharing, Stretch, common_length
from tuner.core.ranks import rank
from tuner.data import load_balance

log = logging.getLogger("tuner")
_MICRO_BATCHES_PER_STAGE = 4  # keeps a pipeline's idle share under a fifth
_MUCH_SHARED = 0.1  # of the tokens. Above it, grouping rows by what they share gains more than even rounds do


class Batcher:
    """`dp_rank` and `dp_size` are those of the data-parallel axis, which a TP, CP or pipeline group shares."""

    def __init__(self, cfg: Config, architecture: Architecture, *, dp_rank: int, dp_size: int) -> None:
        if not 0 <= dp_rank < dp_size:
            raise ValueError(f"dp_rank is {dp_rank}, but must be below dp_size, {dp_size}. Is it the global rank?")
        self.architecture, self.dp_rank, self.dp_size = architecture, dp_rank, dp_size
        self._cfg = cfg
        self._cpu_tokens = cpu_micro_batch_tokens(cfg, architecture, dp_size)
        self._fewest = cfg.gradient_accumulation_steps or 1  # micro-batches of a rank's step
        if cfg.pipeline_parallel_dim > 1:
            self._fewest = max(self._fewest, _MICRO_BATCHES_PER_STAGE * cfg.pipeline_parallel_dim)
        self._sharing: Sharing | None = None
        if cfg.share_prefixes and architecture.supports(Feature.SHARED_PREFIXES):
            self._sharing = Sharing(architecture.long_from)

    def deal(
        self, lengths: Sequence[int], load_row: Callable[[int], Row], together: Sequence[Sequence[int]] = ()
    ) -> list[Batch]:
        """This rank's micro-batches of a step, from the token counts of all its rows. `load_row` takes an index.

        `together` divides all the rows into runs that are best kept on one rank, such as those about one image.
        """
        if self._sharing and self.dp_size <= len(together) < len(lengths):
            loads = [sum(lengths[index] for index in run) for run in together]
            own = load_balance.deal(loads, self.dp_size)[self.dp_rank]
            return self.micro_batches([load_row(index) for run in own for index in together[run]])
        cfg, shares = self._cfg, load_balance.deal(lengths, self.dp_size)
        # Token counts overstate rows that share much. All ranks judge that by the first rank's rows, so they agree.
        if self.dp_size == 1 or (self._sharing and self._share_much([load_row(index) for index in shares[0]])):
            return self.micro_batches([load_row(index) for index in shares[self.dp_rank]])
        most_tokens = self._most_tokens()
        by_rank = load_balance.micro_batches_by_rank(lengths, self.dp_size, most_tokens, cfg.batch_size, self._fewest)
        groups = [[load_row(index) for index in group] for group in by_rank[self.dp_rank]]
        return self._in_order([batch for rows in groups for batch in self._cut(rows, fewest=1)])

    def micro_batches(self, rows: Sequence[Row]) -> list[Batch]:
        """Of rows that are all this rank's."""
        return self._in_order(self._cut(rows, self._fewest))

    def keep_rows_apart(self, reason: str) -> None:
        """From now on, compute no prefix once for several rows. The reason is logged."""
        if self._sharing and rank() == 0:
            log.info(f"Rows that begin alike are computed apart, because {reason}.")
        self._sharing = None

    def _most_tokens(self, prefix: int = 0) -> int:
        cfg = self._cfg
        return cfg.micro_batch_tokens or auto_micro_batch_tokens(cfg, self.architecture, self._cpu_tokens, prefix)

    def _cut(self, rows: Sequence[Row], fewest: int) -> list[Batch]:
        """As few micro-batches as the limits allow, and `fewest` if there are the rows."""
        cfg = self._cfg
        paths = self._paths(rows)
        prefix = common_length(paths) if paths and len(rows) > 1 else 0
        most_tokens = self._most_tokens(prefix)
        parts = [part for row in rows for part in self._parts(row, most_tokens)]
        if len(parts) > len(rows):
            paths = self._paths(parts)
        groups = _group(parts, paths, most_tokens, cfg.batch_size, fewest)
        return [Batch.from_rows([parts[index] for index in group], self._sharing) for group in groups]

    def _in_order(self, batches: list[Batch]) -> list[Batch]:
        if self._cfg.pipeline_parallel_dim == 1:
            return batches
        return [batches[index] for index in load_balance.pipeline_order([len(each.tokens) for each in batches])]

    def _share_much(self, rows: Sequence[Row]) -> bool:
        shared = sum(path[-1].start for path in (self._paths(rows) or {}).values())
        return shared > _MUCH_SHARED * sum(map(_length, rows))

    def _paths(self, rows: Sequence[Row]) -> Paths | None:
        return shared_paths([sequence for row in rows for sequence in row.sequences], self._sharing)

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
