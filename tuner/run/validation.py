"""Validation losses, and what follows from them. Every rank holds the same numbers, so all decide alike."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tuner.config import Config


@dataclass
class Validations:
    cfg: Config
    losses: dict[int, float | None] = field(default_factory=dict)  # by step, in order; None if not finite

    def due(self, step: int, total_steps: int) -> bool:
        every = self.cfg.run_val_every_n_steps
        return step == total_steps or bool(every and step % every == 0)

    def resume(self, losses: Iterable[tuple[int, float | None]], step: int, total_steps: int) -> None:
        """Take over a checkpoint's losses. A run that is made longer forgets the one that only its end called for."""
        self.losses.update(losses)
        if len(self.losses) > 1 and not self.due(step, total_steps):
            self.losses.pop(step, None)

    def scores(self) -> dict[str, float | None]:
        losses = list(self.losses.values())
        return {"initial_val_loss": losses[0], "val_loss": losses[-1]} if losses else {}

    @property
    def out_of_patience(self) -> bool:
        """Whether the last `early_stopping_patience` validations brought no gain, over the starting model either."""
        if not self.cfg.early_stopping_patience:
            return False
        lowest, waited = float("inf"), 0
        for loss in self.losses.values():
            if loss is not None and loss < lowest - self.cfg.early_stopping_min_delta:
                lowest, waited = loss, 0
            else:
                waited += 1
        return waited >= self.cfg.early_stopping_patience
