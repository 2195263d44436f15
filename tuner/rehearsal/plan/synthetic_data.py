"""Rows of one length, every token trained: the most that a config's data can ask of memory."""

from dataclasses import dataclass

import numpy as np

from tuner.config.batches import rows_per_step
from tuner.config.layout import Layout
from tuner.config.schema import Config
from tuner.config.schema.data import RowKind
from tuner.core.architecture import Architecture
from tuner.core.batch import Row, TokenSequence
from tuner.core.devices import auto_micro_batch_tokens, cpu_micro_batch_tokens
from tuner.core.model_source import TokenizerFiles
from tuner.data import Data, Sampler
from tuner.data.corpus import Corpus


@dataclass(frozen=True)
class _Rows:
    """What the sampler asks of a split, and of its one selection."""

    count: int
    tokens: int
    sequences: int  # in a row
    weight: float = 1.0
    image_store: None = None

    def __len__(self) -> int:
        return self.count

    @property
    def selections(self) -> list["_Rows"]:
        return [self]

    @property
    def starts(self) -> list[int]:
        return [0, self.count]

    @property
    def labels(self) -> np.ndarray:
        return np.ones(self.count, bool)

    def length(self, row: int) -> int:
        return self.tokens * self.sequences

    def row(self, row: int) -> Row:
        """No two sequences begin alike. The tokens are never looked up, so they need not be in the vocabulary."""
        ids, trained = range(row * self.sequences, (row + 1) * self.sequences), np.ones(self.tokens, bool)
        return Row(row, [TokenSequence(each, np.full(self.tokens, each), trained) for each in ids])


class _SyntheticData(Data):
    @property
    def corpora(self) -> list[Corpus]:
        return []  # no file is behind these rows


def fullest_data(cfg: Config, architecture: Architecture, layout: Layout, longest: int, row_kind: RowKind) -> Data:
    """Rows of `longest` tokens, or shorter ones where more of those make a larger micro-batch."""
    sequences = 2 if row_kind == "pair" else 1

    def data(tokens: int) -> Data:
        return _SyntheticData(
            splits={"train": _Rows(2 * rows_per_step(cfg, layout.dp_size), tokens, sequences)},  # type: ignore[dict-item]
            row_kind=row_kind,
            architecture=architecture,
            tokenizer_files=TokenizerFiles(files={}, vocab_size=architecture.vocab_size, end_token_ids=()),
            vocab_size=architecture.vocab_size,
            max_length=longest,
            trained_share=1.0,
            fingerprint={"train": ""},
            inputs={},
        )

    def largest_micro_batch(data: Data) -> int:
        sampler = Sampler(data, cfg, dp_rank=0, dp_size=layout.dp_size)
        return max(len(batch.tokens) for batch in sampler.micro_batches(1))

    if cfg.grpo:  # the prompt leaves room for the longest completion, which the rollouts add
        return data(max(longest - cfg.grpo.max_new_tokens, 1))
    cpu_tokens = cpu_micro_batch_tokens(cfg, architecture, layout.dp_size)
    budget = (cfg.micro_batch_tokens or auto_micro_batch_tokens(cfg, architecture, cpu_tokens)) // sequences
    if budget <= longest or budget % longest == 0 or any(section.packed for section in cfg.dataset):
        return data(longest)
    return max(data(longest), data(max(2, budget // -(-budget // longest))), key=largest_micro_batch)
