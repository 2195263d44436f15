"""The output folder: what lies where, and how things make room without being lost."""

import logging
import re
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from tuner.checkpoint import checkpoint_format
from tuner.core import atomic_files

log = logging.getLogger("tuner")

RECORD_KEY = "tune_run"
EARLIER_RUNS = "earlier_runs"  # in the record: the ids that the folder has had, one of which its mirror may still have
PROBE = ".probe"  # written and removed again, to test a folder
STAMP = "training.json"  # in an export: which run and step it comes from
CARD = "README.md"  # in an export


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def record(self) -> Path:
        """Says which training the folder belongs to."""
        return self.root / "run.json"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    @property
    def restored(self) -> Path:
        """Lists what came from a mirror into the empty folder, until a launch has shown that it is the same run."""
        return self.root / ".restored.json"

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def summary(self) -> Path:
        return self.root / "summary.json"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def metrics(self) -> Path:
        return self.logs / "metrics.jsonl"

    @property
    def rollouts(self) -> Path:
        return self.logs / "rollouts.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def best_weights(self) -> Path:
        """Holds the weights that validated best so far, as a checkpoint without optimizer state."""
        return self.root / "best_weights"

    @property
    def final(self) -> Path:
        return self.root / "final"

    @property
    def best(self) -> Path:
        return self.root / "best"

    @property
    def rows(self) -> Path:
        """Rows that a Python call gave in memory. They are saved before the run begins."""
        return self.root / "rows"

    @property
    def evaluation(self) -> Path:
        """What `tune eval` writes. It may come before the run, to score the base model."""
        return self.root / "eval"

    @property
    def scores(self) -> Path:
        return self.evaluation / "scores.json"

    def epoch_export(self, epoch: int) -> Path:
        """Of an epoch counted from 1. The folders count from 0, as torchtune's do."""
        return self.root / f"epoch_{epoch - 1}"

    def epoch_exports(self) -> list[Path]:
        return sorted(path for path in self.root.glob("epoch_*") if re.fullmatch(r"epoch_\d+", path.name))

    def exports(self) -> list[Path]:
        return [path for path in (self.final, self.best) if path.exists()] + self.epoch_exports()

    def read_record(self) -> dict[str, Any]:
        record = atomic_files.read_json(self.record)
        return record if RECORD_KEY in record else {}

    def foreign_entries(self) -> list[str]:
        """What shows that the folder is neither new nor a run's."""
        if not self.root.is_dir() or self.read_record():
            return []
        harmless = {self.lock.name, PROBE, atomic_files.partial_path(self.record).name, "lost+found"}
        harmless |= {path.name for path in (self.evaluation, self.rows) if path.is_dir()}
        harmless |= {atomic_files.partial_path(path).name for path in (self.evaluation, self.restored)}
        harmless.add(self.restored.name)
        return sorted(path.name for path in self.root.iterdir() if path.name not in harmless)

    def holds_results(self) -> bool:
        return bool(
            checkpoint_format.list_steps(self.checkpoints)
            or checkpoint_format.list_steps(self.best_weights)
            or self.exports()
        )

    def set_aside(self, path: Path, name: str | None = None) -> None:
        """Move something out of a run's way. Nothing that a user may want is deleted."""
        if not path.exists():
            return
        wanted = self.root / "superseded" / (name or path.name)
        places = (wanted.with_stem(f"{wanted.stem}_{n}") if n > 1 else wanted for n in count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        is_folder = path.is_dir()
        shutil.move(path, place)
        if is_folder:
            log.info(f"Moved {path} to {place}.")

    def set_export_aside(self, export: Path) -> None:
        step = atomic_files.read_json(export / STAMP).get("step")
        # Scores go with the model, even one that the user has removed, or they would pass for its successor's.
        if (export == self.final or export.exists()) and self._has_scored_an_export():
            self.set_aside(self.evaluation, f"eval_step_{step}" if step else None)
        self.set_aside(export, f"{export.name}_step_{step}" if step else None)

    def _has_scored_an_export(self) -> bool:
        try:
            return any(model["label"] != "base" for model in atomic_files.read_json(self.scores)["models"])
        except (KeyError, TypeError):  # no scores, or a file that tune did not write
            return False

    def remove_partials(self) -> None:
        """Clear away what a killed launch was in the middle of writing."""
        for partial in (*map(atomic_files.partial_path, (self.final, self.best)), *self.root.glob(".epoch_*.partial")):
            shutil.rmtree(partial, ignore_errors=True)
        for parent in (self.checkpoints, self.best_weights):
            for partial in parent.glob(atomic_files.PARTIAL_PATTERN):
                shutil.rmtree(partial)
