"""Checking that the logits which training will see are transformers' own, and that no token changes earlier ones."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tuner.core import ranks
from tuner.core.batch import Batch, Row, TokenSequence
from tuner.core.mesh import Mesh
from tuner.errors import UserError

log = logging.getLogger("tuner")
_TOKENS = 16
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # of the largest logit


@torch.no_grad()
def check_logits(both: Callable[[Batch], Tensor], name: str, vocab_size: int, lack: str, mesh: Mesh) -> None:
    """`both` gives our logits for all targets and then transformers' for the first row, [n, vocabulary]. Collective."""
    try:
        first, second, theirs = both(_two_rows(vocab_size)).chunk(3)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # in code that tune has never seen
        raise UserError(
            f"{name} fails when tune runs it through transformers in {mesh.precision} precision "
            f"({type(error).__name__}: {error}).\nChoose another model, or another dtype."
        ) from error
    allowed = _TOLERANCES[mesh.compute_dtype] * theirs.abs().max()
    difference, leak = (first - theirs).abs().max(), (first - second)[:-1].abs().max()

    def judge() -> None:
        if not allowed.isfinite():
            raise UserError(f"{name} gives logits that are not finite. Restore its own files, or set dtype=fp32.")
        if not difference <= allowed:
            raise UserError(
                f"tune's logits for {name} differ from transformers' own by {difference:.2g}: the model does something "
                "around its output layer that tune does not.\nChoose another model."
            )
        if not leak <= allowed:
            raise UserError(
                f"In {name} a token sees those after it, so it can't learn to predict them. Choose another."
            )

    ranks.on_every_rank(judge)
    log.info("transformers runs this model (%s). Its logits and tune's differ by %.1g at most.", lack, difference)


def _two_rows(vocab_size: int) -> Batch:
    """They differ only in their last input."""
    tokens = np.tile(np.random.default_rng(0).integers(0, vocab_size, _TOKENS + 1), (2, 1))
    tokens[1, -2] = (tokens[0, -2] + 1) % vocab_size
    return Batch.from_rows([Row(i, [TokenSequence(i, tokens[i], np.ones(_TOKENS + 1, bool))]) for i in range(2)])
