"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tuner.core.ops.truncation import kept_tokens
from tuner.core.randomness import key_of, mix_with_range
from tuner.errors import UserError

_BELOW_ONE = 1 - 2**-24  # in fp32
_LOGITS_AT_ONCE = {"cpu": 2**18, "cuda": 2**25}  # on CPU they then stay in the cache


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    step: int = 0  # of the training

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise UserError(f"temperature is {self.temperature}, but it must be 0 or more.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k is {self.top_k}, but it must be 1 or more.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}, but it must be above 0 and at most 1.")

    def choose(self, logits: Tensor, keys: Sequence[tuple[int, int, int]]) -> tuple[Tensor, Tensor]:
        """A token and its log-probability for each row of `logits`, [rows, vocabulary].

        A draw is Gumbel-max: the token whose logit is highest once noise is added. The noise depends only on the seed,
        the step and the row's key, so rounding changes a draw only at a near-tie. The log-probability is in the
        distribution that was drawn from, or the model's own at temperature 0. It is NaN where a logit is NaN or +inf.
        """
        logits = logits.float().contiguous()
        row_keys = torch.tensor([key_of("sample", self.seed, self.step, *key) for key in keys], device=logits.device)
        rows = max(1, _LOGITS_AT_ONCE[logits.device.type] // logits.shape[1])
        tokens, log_probs = zip(*map(self._choose, logits.split(rows), row_keys.split(rows)), strict=True)
        return torch.cat(tokens), torch.cat(log_probs).masked_fill(~logits.amax(-1).isfinite(), torch.nan)

    def warp(self, logits: Tensor) -> Tensor:
        """Temperature, then top-k, then top-p. A token that is left out gets -inf."""
        logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        kept = kept_tokens(logits, self.top_k, self.top_p)
        return logits if kept is None else logits.where(kept, -torch.inf)

    def _choose(self, logits: Tensor, row_keys: Tensor) -> tuple[Tensor, Tensor]:
        shifted = self.warp(logits) if self.temperature else logits - logits.amax(-1, keepdim=True)
        weights = shifted.exp()
        log_total = weights.sum(-1).log()
        # The noise is -log(time), so this is the exponential of the noisy logits.
        scores = weights.div_(_waiting_times(row_keys, logits.shape[1])) if self.temperature else logits
        tokens = scores.argmax(-1)
        return tokens, shifted.gather(1, tokens[:, None])[:, 0] - log_total


def _waiting_times(row_keys: Tensor, count: int) -> Tensor:
    """Exponentially distributed, [rows, count], from random bits that are the same on every device."""
    # The shortest times, which win, come from uniform values near 0, where fp32 is finest.
    minus_uniform = mix_with_range(row_keys, count).float().add_(0.5).mul_(-(2**-32) * _BELOW_ONE)
    return minus_uniform.log1p_().neg_()
