"""Running a recipe as it is, and noting what its engine computes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch.optim import Optimizer

from tuner.checkpoint.gather import gather_tensors
from tuner.config import Config
from tuner.config.schema.data import RowKind
from tuner.core.model_source import ModelSource
from tuner.core.routing import ROUTE_OBSERVER
from tuner.core.stage import Stages
from tuner.data import Data
from tuner.data.preparation import ROW_READER
from tuner.rehearsal.pictures import RandomPictures, with_pictures
from tuner.rehearsal.verify.routes import RouteRecorder, RouteReplayer, Routes
from tuner.training.step_observer import STEP_OBSERVER, StepObserver

# With Adam's usual 1e-8, a gradient that is only rounding noise moves its weight by the whole learning rate.
LEAST_EPS = 1e-3


@dataclass
class Step:
    tokens: int
    loss: float
    grad_norm: float
    gradients: dict[str, np.ndarray]  # whole, before clipping


@dataclass
class Training:
    steps: list[Step] = field(default_factory=list)
    held_out_losses: list[float] = field(default_factory=list)
    replaced_eps: float | None = None
    routes: Routes = field(default_factory=dict)


class _Recorder(StepObserver):
    def __init__(self) -> None:
        self.training = Training()
        self._gradients: dict[str, np.ndarray] = {}

    def before_update(self, stages: Stages, optimizer: Optimizer) -> None:
        self._gradients = {name: whole.numpy() for name, whole in gather_tensors(stages, lambda p: p.grad)}
        for group in optimizer.param_groups:  # here and not in the config, for a recipe's own optimizer too
            if isinstance(group.get("eps"), float) and group["eps"] < LEAST_EPS:
                self.training.replaced_eps, group["eps"] = group["eps"], LEAST_EPS

    def after_update(self, *, tokens: int, loss: float, grad_norm: float) -> None:
        self.training.steps.append(Step(tokens, loss, grad_norm, self._gradients))

    def after_evaluation(self, loss: float) -> None:
        self.training.held_out_losses.append(loss)


def observe(
    run_recipe: Callable[[Config], None], cfg: Config, routes: Routes | None = None, images: bool = False
) -> Training:
    """Call it on every rank. Only rank 0's result has gradients. Near-ties between experts follow `routes`."""
    recorder, own_routes = _Recorder(), RouteRecorder()
    read_rows = ROW_READER.current

    def read_with_pictures(cfg: Config, source: ModelSource, row_kind: RowKind) -> Data:
        assert source.architecture.vision
        return with_pictures(read_rows(cfg, source, row_kind), RandomPictures(source.architecture.vision).spans_for)

    with (
        STEP_OBSERVER.supplied(recorder),
        ROUTE_OBSERVER.supplied(RouteReplayer(routes) if routes else own_routes),
        ROW_READER.supplied(read_with_pictures if images else read_rows),
    ):
        run_recipe(cfg)
    recorder.training.routes = own_routes.routes
    return recorder.training
