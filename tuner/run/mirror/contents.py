"""Which parts of a run's folder are mirrored, by their names within it."""

import re
from pathlib import Path

from tuner.checkpoint import checkpoint_format
from tuner.core import atomic_files
from tuner.run.output.run_folder import STAMP, RunFolder

CHECKPOINTS, BEST_WEIGHTS, FINAL = "checkpoints", "best_weights", "final"
RECORD, SUMMARY = "run.json", "summary.json"

# Files that stand alone. Any other file is of use only together with the rest of its folder.
_SINGLE_FILES = (RECORD, "config.yaml", "trained_rows.npy", SUMMARY)
_FOLDERS_OF_SINGLE_FILES = ("rows", "logs", "eval")
_EXPORT = re.compile(r"final|best|epoch_\d+")


def step_of(name: str, parent: str) -> int | None:
    """4 for checkpoints/step_4; None for what is no step in that parent."""
    match = re.fullmatch(rf"{parent}/step_(\d+)", name)
    return int(match[1]) if match else None


def is_export(name: str) -> bool:
    return bool(_EXPORT.fullmatch(name))


def is_single_file(name: str) -> bool:
    return name in _SINGLE_FILES or name.startswith(tuple(f"{each}/" for each in _FOLDERS_OF_SINGLE_FILES))


def single_files(folder: RunFolder) -> list[str]:
    inner = [f"{each}/{name}" for each in _FOLDERS_OF_SINGLE_FILES for name in files_in(folder.root / each)]
    return [name for name in _SINGLE_FILES if (folder.root / name).is_file()] + inner


def files_in(folder: Path) -> list[str]:
    """Without what is still being written, and without links, which could lead to any file of the machine."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sorted(path.relative_to(folder).as_posix() for path in paths if not path.match(atomic_files.PARTIAL_PATTERN))


def saved_steps(folder: RunFolder, parent: str) -> list[str]:
    """Newest first."""
    return [f"{parent}/{path.name}" for path in checkpoint_format.list_steps(folder.root / parent).values()]


def id_of(path: Path) -> str | None:
    """What tells a checkpoint or an export from another of the same name. None if tune has written none there."""
    if stamp := atomic_files.read_json(path / STAMP):
        return " ".join(map(str, stamp.values()))
    return atomic_files.read_json(path / checkpoint_format.MANIFEST).get("id")


def finished_at(folder: RunFolder) -> int | None:
    summary = atomic_files.read_json(folder.summary)
    return summary["steps"] if summary.get("status") == "finished" and folder.final.is_dir() else None
