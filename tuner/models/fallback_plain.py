"""A fallback stage as transformers' own model again, for generating."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tuner.core.model_inputs import ModelInputs
from tuner.models.fallback import _Block, _Row


@contextmanager
def plain_model(stage: Any, inputs: ModelInputs) -> Iterator[Any]:
    """Its blocks run when transformers calls them. Weights and adapters stay the stage's, and must be whole."""
    classes = [type(block) for block in stage.blocks()]
    stage._context.row = _Row(inputs, slice(1), -1)  # projections ask for inputs, which only dropout reads
    for block in stage.blocks():
        block.__class__ = next(base for base in type(block).__bases__ if base is not _Block)
    try:
        yield stage._model.eval()
    finally:
        for block, kind in zip(stage.blocks(), classes, strict=True):
            block.__class__ = kind
