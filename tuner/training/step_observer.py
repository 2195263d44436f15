"""How `tune verify` sees what a recipe's engine computes, whatever the recipe does around it."""

from torch.optim import Optimizer

from tuner.core.seam import Seam
from tuner.core.stage import Stages


class StepObserver:
    """The engine calls it on every rank, so it may make collective calls. This one does nothing."""

    def before_update(self, stages: Stages, optimizer: Optimizer) -> None:
        """The step's gradients are complete, and not yet clipped."""

    def after_update(self, *, tokens: int, loss: float, grad_norm: float) -> None:
        """The optimizer has stepped, unless the step was skipped."""

    def after_evaluation(self, loss: float) -> None:
        """A pass over held-out rows has ended."""


STEP_OBSERVER = Seam(StepObserver())
