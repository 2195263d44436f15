"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tuner.errors import RunError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def choose(self, logits: Tensor, keys: Sequence[tuple[int, int]]) -> Tensor:
        """A token for each row of logits.

        A draw depends on the seed and its key, which is the request and the token's number, so no batch or layout
        changes it.
        """
        best, tokens = logits.max(-1)
        if not best.isfinite().all():
            raise RunError("the model's logits are not finite. Its weights are damaged, or need dtype=fp32.")
        if not self.temperature:
            return tokens
        draws = torch.tensor([np.random.default_rng([self.seed, *key]).random() for key in keys], dtype=torch.float64)
        totals = self.probabilities(logits - best[:, None]).cumsum(-1, dtype=torch.float64)
        return torch.searchsorted(totals, draws.to(totals.device)[:, None] * totals[:, -1:], right=True)[:, 0]

    def probabilities(self, logits: Tensor) -> Tensor:
        """Temperature, then top-k, then top-p."""
        logits = logits.contiguous() / self.temperature
        if self.top_k and self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p and self.top_p < 1:
            likeliest, order = logits.softmax(-1).topk(min(self.top_k or logits.shape[1], logits.shape[1]))
            kept = likeliest.cumsum(-1) - likeliest < self.top_p
            logits = logits.where(torch.zeros_like(logits, dtype=torch.bool).scatter(1, order, kept), -torch.inf)
        return logits.softmax(-1)
