"""What must hold of a model that transformers runs: a layout that it can have, and logits that are its own."""

import logging

import numpy as np
import torch
from torch import Tensor

from tuner.config.layout import Layout
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.architecture import Architecture
from tuner.core.batch import Batch, Row, TokenSequence
from tuner.core.head import Head
from tuner.core.stage import Stages
from tuner.errors import UserError
from tuner.models.fallback import FallbackStage
from tuner.parallel.context_parallel import make_inputs
from tuner.parallel.fsdp import release_weights

log = logging.getLogger("tuner")
_TOKENS = 16
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # of the largest logit


def check_fallback_layout(cfg: Config, architecture: Architecture, layout: Layout) -> None:
    degrees = {"tensor_parallel_dim": layout.tp, "context_parallel_dim": layout.cp, "pipeline_parallel_dim": layout.pp}
    if architecture.fallback and (keys := [key for key, degree in degrees.items() if degree > 1]):
        raise UserError(
            f"{' and '.join(map(cfg.describe, keys))}, but {cfg.model.path} has {architecture.fallback}, so it trains "
            f"through transformers, under DDP and FSDP only.\nSet {' and '.join(f'{key}=1' for key in keys)}."
        )


def check_fallback_logits(stages: Stages) -> None:
    """Compare the logits that training will see with transformers' own, and see that no token shapes earlier ones."""
    stage, name = stages[0], stages.source.name
    if not isinstance(stage, FallbackStage):
        return
    ours, theirs = _probe(stage, stages)
    first, second = ours.chunk(2)
    allowed = _TOLERANCES[stages.compute_dtype] * theirs.abs().max()
    error, leak = (first - theirs).abs().max(), (first - second)[:-1].abs().max()

    def judge() -> None:
        if not allowed.isfinite():
            raise UserError(f"{name} gives logits that are not finite. Restore its own files, or set dtype=fp32.")
        if not error <= allowed:
            raise UserError(
                f"tune's logits for {name} differ from transformers' own by {error:.2g}: the model does something "
                "around its output layer that tune does not.\nChoose another model."
            )
        if not leak <= allowed:
            raise UserError(
                f"In {name} a token sees those after it, so it can't learn to predict them. Choose another."
            )

    ranks.on_every_rank(judge)
    lack = stages.source.architecture.fallback or "the recipe's changes"
    log.info("transformers runs this model (%s). Its logits and tune's differ by %.1g at most.", lack, error)


@torch.no_grad()
def _probe(stage: FallbackStage, stages: Stages) -> tuple[Tensor, Tensor]:
    """Our logits for two rows that differ in their last input, and transformers' for the first."""
    vocab_size = stages.source.architecture.vocab_size
    tokens = np.tile(np.random.default_rng(0).integers(0, vocab_size, _TOKENS + 1), (2, 1))
    tokens[1, -2] = (tokens[0, -2] + 1) % vocab_size
    rows = [Row(i, [TokenSequence(i, tokens[i], np.ones(_TOKENS + 1, bool))]) for i in range(2)]
    inputs = make_inputs(Batch.from_rows(rows), stages.mesh)

    def both(head: Head) -> Tensor:
        return torch.cat([head.map_logits(lambda logits, _: logits), stage.own_logits(inputs).float()])

    inputs.score = both
    modes = [(module, module.training) for module in stage.modules()]
    stage.eval()
    try:
        logits = stage(None, inputs)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # in code that tune has never seen
        raise UserError(
            f"{stages.source.name} fails when tune runs it through transformers in {stages.mesh.precision} precision "
            f"({type(error).__name__}: {error}).\nChoose another model, or another dtype."
        ) from error
    release_weights(stages)
    for module, training in modes:
        module.training = training
    return logits[: 2 * _TOKENS], logits[2 * _TOKENS :]
