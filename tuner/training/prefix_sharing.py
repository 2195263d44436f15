"""When rows may not share a prefix. The batcher knows only the model's source, and not what a recipe made of it."""

from tuner.core.layer_spec import Feature
from tuner.core.stage import Stages
from tuner.data import Data
from tuner.data.batcher import Batcher


def limit_sharing(batcher: Batcher, data: Data, stages: Stages, teacher: Stages | None = None) -> None:
    """Keep the rows apart where sharing would change a result. Call it before the first pass."""
    if stages.has_dropout:
        batcher.keep_rows_apart("dropout gives each of them other values")
    for name, model in [("model", stages), ("teacher", teacher)]:
        if model is None:
            continue
        if reason := model.architecture.why_not(Feature.SHARED_PREFIXES):
            batcher.keep_rows_apart(f"the {name} {reason}")
        elif model.architecture.long_from not in (None, data.architecture.long_from):
            batcher.keep_rows_apart(f"the {name}'s LongRoPE depends on each row's length")
