"""What `tuner.train` returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.core import atomic_files
from tuner.run.output.run_folder import RunFolder


@dataclass(frozen=True)
class Result:
    """What `train` returns: a run, as its folder holds it.

    It stands for that folder wherever a path or a config is wanted.

    Attributes:
        output_dir: The run's folder.
    """

    output_dir: Path
    final: Path | None
    """The exported model. None until the run has exported it, as when `max_time` has stopped it."""
    best: Path | None
    """The weights that validated best, where the run kept them."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of logs/metrics.jsonl: one for each step."""
    summary: dict[str, Any] = field(repr=False)
    """summary.json. Its `status` is `finished` or `stopped`."""

    @classmethod
    def read(cls, output_dir: Path) -> "Result":
        folder = RunFolder(output_dir)
        summary = atomic_files.read_json(folder.summary)
        lines = folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else []
        exported = summary.get("status") == "finished"  # else an export is that of an earlier, shorter run
        return cls(
            output_dir=output_dir,
            final=folder.final if exported and folder.final.is_dir() else None,
            best=folder.best if exported and folder.best.is_dir() else None,
            metrics=[json.loads(line) for line in lines],
            summary=summary,
        )

    def __fspath__(self) -> str:
        return str(self.output_dir)
