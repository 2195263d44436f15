"""Muon's orthogonalisation: a polynomial iteration that takes a matrix's singular values towards 1."""

from typing import NamedTuple

import torch
from torch import Tensor


class NewtonSchulz(NamedTuple):
    coefficients: tuple[float, float, float]
    steps: int
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        """Of a matrix, or of each of a stack, in its own precision."""
        if x.shape[-2] > x.shape[-1]:  # the Gram matrix of the shorter side is the cheaper one
            return self(x.mT).mT
        linear, cubic, quintic = self.coefficients
        add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
        x = x / _frobenius_norm(x).clamp(min=self.eps)
        for _ in range(self.steps):
            gram = x @ x.mT
            x = add_product(x, add_product(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x


def _frobenius_norm(x: Tensor) -> Tensor:
    """By rows first: on CPU, a norm over millions of values at once is off in the fourth digit."""
    rows = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.linalg.vector_norm(rows, dim=-2, keepdim=True).to(x.dtype)
