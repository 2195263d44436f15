"""Whether two trainings are the same, to rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from tuner.rehearsal.verify.observer import Step, Training

SCALAR_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
_NOISE_FLOOR = 1e-3  # of the model's largest gradient; a tensor whose true gradient is zero holds only noise


@dataclass(frozen=True)
class Check:
    """One quantity, on one process and on the layout."""

    step: int | None
    what: str
    expected: float | None
    found: float | None
    error: float
    tolerance: float
    parameter: str | None = None  # of gradients: the first that differs, or else the one that is furthest off

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def compare(expected: Training, found: Training, *, loss_cancels: bool = False) -> list[Check]:
    """With `loss_cancels`, the loss is a sum near 0 of terms near 1, as it is of advantages, and is judged by those."""
    checks = []
    for number, (one, many) in enumerate(zip(expected.steps, found.steps, strict=False), 1):
        checks += [
            # If every rank trains all the rows, the mean is right and only the count shows it.
            _scalar(number, "trained tokens", one.tokens, many.tokens, 0),
            _scalar(number, "loss", one.loss, many.loss, least_scale=float(loss_cancels)),
            _scalar(number, "gradient norm", one.grad_norm, many.grad_norm),
            _gradients(number, one, many),
        ]
    if len(expected.steps) != len(found.steps):
        checks.append(_scalar(None, "steps", len(expected.steps), len(found.steps), 0))
    for losses in zip_longest(expected.held_out_losses, found.held_out_losses, fillvalue=math.nan):
        checks.append(_scalar(None, "held-out loss", *losses))
    return checks


def first_difference(checks: list[Check]) -> str | None:
    """Sentences about the earliest step that differs; later ones only follow from it."""
    failed = [check for check in checks if not check.passed]
    if not failed:
        return None
    return "\n".join(_describe(check) for check in failed if check.step == failed[0].step)


def _describe(check: Check) -> str:
    where = f"In step {check.step}" if check.step else "In the run"
    if check.parameter is None:
        return f"{where}, {check.what}: {check.found:.7g}, where one process has {check.expected:.7g}."
    amount = f"off by {check.error:.1e} of its largest value"
    return (
        f"{where}, the first parameter whose gradient differs is {check.parameter}: "
        f"{amount if math.isfinite(check.error) else 'missing on one side, or not finite'}."
    )


def _scalar(
    step: int | None,
    what: str,
    expected: float,
    found: float,
    tolerance: float = SCALAR_TOLERANCE,
    least_scale: float = 0.0,
) -> Check:
    return Check(step, what, expected, found, abs(found - expected) / (max(abs(expected), least_scale) or 1), tolerance)


def _gradients(step: int, expected: Step, found: Step) -> Check:
    errors = dict(_gradient_errors(expected.gradients, found.gradients))
    differing = (name for name, error in errors.items() if not error <= GRADIENT_TOLERANCE)
    name = next(differing, None) or max(errors, key=errors.__getitem__)
    return Check(step, f"{len(errors)} gradients", None, None, errors[name], GRADIENT_TOLERANCE, name)


def _gradient_errors(expected: dict[str, np.ndarray], found: dict[str, np.ndarray]) -> Iterator[tuple[str, float]]:
    largest = {name: float(np.abs(gradient).max()) for name, gradient in expected.items()}
    floor = _NOISE_FLOOR * max(largest.values()) or 1.0
    for name in expected | found:
        if name in expected and name in found and expected[name].shape == found[name].shape:
            yield name, float(np.abs(found[name] - expected[name]).max()) / max(largest[name], floor)
        else:
            yield name, math.inf
