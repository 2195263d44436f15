"""A sweep's folder: a run's folder for each combination, the list of them, and their report."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from tuner.core import atomic_files
from tuner.errors import UserError

_FORMAT_KEY = "tune_sweep"
_NAME = re.compile(r"\w[\w.+-]*")


@dataclass
class SweepRun:
    name: str  # of its folder
    values: dict[str, str]  # of the varied keys, as they were typed
    error: str | None = None  # why its last launch failed


@dataclass(frozen=True)
class SweepFolder:
    root: Path

    @property
    def record(self) -> Path:
        return self.root / "sweep.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    def exists(self) -> bool:
        return _FORMAT_KEY in atomic_files.read_json(self.record)

    def is_readable(self) -> bool:
        try:
            self.read_runs()
        except UserError:
            return False
        return self.exists()

    def read_runs(self) -> list[SweepRun]:
        """Every combination that a launch has asked for. Empty for a folder that is no sweep's."""
        record = atomic_files.read_json(self.record)
        if _FORMAT_KEY not in record:
            return []
        try:
            runs = [SweepRun(**each) for each in record["runs"]]
            texts = [text for run in runs for text in (*run.values.values(), run.error or "")]
            # A sweep from someone else could name any folder.
            whole = all(_NAME.fullmatch(run.name) for run in runs) and all(isinstance(text, str) for text in texts)
        except (LookupError, TypeError, AttributeError):
            whole = False
        if not whole or record[_FORMAT_KEY] != 1:
            raise UserError(
                f"{self.record} is damaged, or comes from a later version of tune.\n"
                "Remove it, and run the sweep's command again: finished runs are kept."
            )
        return runs

    def write_runs(self, runs: Iterable[SweepRun]) -> None:
        with atomic_files.writing(self.record):
            record = {_FORMAT_KEY: 1, "runs": [asdict(run) for run in runs]}
            atomic_files.replace_file(self.record, atomic_files.json_bytes(record))


def without_sweep_files(words: Iterable[str]) -> list[str]:
    """A command's arguments, less the files that a shell finds beside the runs in `SWEEP/*`."""

    def is_own_file(path: Path) -> bool:
        folder = SweepFolder(path.parent)
        return path in (folder.record, folder.report) and folder.exists()

    return [word for word in words if not is_own_file(Path(word))]
