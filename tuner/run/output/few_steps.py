"""The warning for a run that is too short to learn anything."""

import logging
import math

from tuner.config import Config
from tuner.data import Data
from tuner.data.notes import counted

log = logging.getLogger("tuner")

_FEW = 20
_ENOUGH = 60
_SMALL_BATCH, _MOST_EPOCHS = 8, 10


def warn_of_few_steps(cfg: Config, data: Data, rows_per_step: int, total_steps: int) -> None:
    chosen = total_steps in (cfg.max_steps, (cfg.max_steps_per_epoch or 0) * cfg.epochs)
    if total_steps >= _FEW or chosen or (cfg.max_steps or _FEW) < _FEW:
        return
    training = data.splits["train"].selections
    packed = any(each.pack_length for each in training)
    now = sum(max(1, round(each.weight * len(each))) for each in training)
    rows = sum(max(1, round(each.weight * len(each.examples))) for each in training)
    fewest = 2 if data.row_kind == "labelled" else 1  # KTO's baseline needs a second row
    batch = min(rows_per_step, _SMALL_BATCH, max(fewest, rows * _MOST_EPOCHS // _ENOUGH))
    steps = rows // batch if cfg.drop_last else math.ceil(rows / batch)
    epochs = max(cfg.epochs, min(_MOST_EPOCHS, math.ceil(_ENOUGH / steps)))
    overrides = []
    if batch != rows_per_step:
        overrides.append(f"global_batch_size={batch}")
    if epochs != cfg.epochs:
        overrides.append(f"epochs={epochs}")
    for index, section in enumerate(cfg.dataset):
        if section.packed:
            overrides.append(f"dataset.{index}.packed=false" if len(cfg.dataset) > 1 else "dataset.packed=false")
    overrides += [f"{key}=null" for key in ("max_steps", "max_steps_per_epoch") if getattr(cfg, key)]
    fix = f"For {counted(steps * epochs, 'step')}, add {' '.join(overrides)}, with a new output_dir."
    log.warning(
        f"This run has only {counted(total_steps, 'step')} ({counted(now, 'pack' if packed else 'row')}, "
        f"{rows_per_step:,} a step, {counted(cfg.epochs, 'epoch')}), which is too few to learn much.\n"
        + (fix if overrides else "Add rows.")
    )
