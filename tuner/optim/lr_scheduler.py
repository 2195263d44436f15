"""The learning rate as a function of the step, so that it has no state to lose."""

import math

from tuner.config.schema.training import ScheduleConfig

_DEFAULT_WARMUP_SHARE = 0.03
_WSD_DECAY_SHARE = 0.2


def lr_factor(schedule: ScheduleConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate for a step, counted from 1. By default neither the first nor the last is 0."""
    warmup = schedule.warmup_steps
    if warmup is None:
        warmup = 0 if schedule.name == "constant" else math.ceil(_DEFAULT_WARMUP_SHARE * total_steps)
    if step <= warmup:
        return (step - schedule.warmup_from_zero) / warmup
    left = (total_steps - step + 1) / (total_steps - warmup)
    match schedule.name:
        case "linear":
            return left
        case "cosine":
            return (1 - math.cos(math.pi * (2 * schedule.cycles * left + (1 - 2 * schedule.cycles)))) / 2
        case "wsd":
            return min(1.0, (total_steps - step + 1) / math.ceil(_WSD_DECAY_SHARE * total_steps))
    return 1.0
