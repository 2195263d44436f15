"""Rows of a frozen embedding or head that train all the same: those of tokens that the model has never learnt."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tuner.core.ops.linear import Adapter

# Of a usual row's length. SmolLM2's chat tokens are at 0.02 in the base model, and at 0.12 in the Instruct one.
_UNTRAINED_DISTANCE = 0.05
_ROWS_AT_A_TIME = 8192


class TokenRows(Adapter):
    """Stand in for a table's rows. Every TP rank holds them all, and uses those in its range of the vocabulary."""

    ids: Tensor

    def __init__(self, tokens: Sequence[int], rows: nn.Parameter) -> None:
        super().__init__({})
        self.rows = rows
        self.register_buffer("ids", torch.tensor(tokens, device="cpu"), persistent=False)
        self._tokens = tokens

    def in_table(self, table: Tensor, first: int) -> Tensor:
        own = self._within(range(first, first + len(table)))
        return table.index_copy(0, self.ids[own] - first, self.rows[own])

    def in_lookup(self, x: Tensor, tokens: Tensor, vocabulary: range, scale: Tensor | float = 1.0) -> Tensor:
        own = self._within(vocabulary)
        matches = tokens[..., None] == self.ids[own]
        return torch.where(matches.any(-1, keepdim=True), (matches.to(x.dtype) @ self.rows[own] * scale).type_as(x), x)

    def forward(self, embedding: nn.Embedding, arguments: tuple[Tensor], x: Tensor) -> Tensor:
        """A forward hook for transformers' embeddings, some of which scale what they look up."""
        return self.in_lookup(x, arguments[0], range(embedding.num_embeddings), getattr(embedding, "embed_scale", 1.0))

    def _within(self, vocabulary: range) -> slice:
        return slice(bisect_left(self._tokens, vocabulary.start), bisect_left(self._tokens, vocabulary.stop))


def untrained(table: Tensor, candidates: Sequence[int]) -> set[int]:
    """Rows that training never told apart end up at zero, or all in one place."""
    if not candidates:
        return set()
    ids = torch.tensor(candidates)
    rows, lengths = table[ids].float(), []
    nearest = rows.norm(dim=1)
    for first in range(0, len(table), _ROWS_AT_A_TIME):
        others = table[first : first + _ROWS_AT_A_TIME].float()
        itself = ids[:, None] == torch.arange(first, first + len(others))
        nearest = nearest.minimum(torch.cdist(rows, others).masked_fill(itself, torch.inf).amin(1))
        lengths.append(others.norm(dim=1))
    return set(ids[nearest < _UNTRAINED_DISTANCE * torch.cat(lengths).median()].tolist())
