"""Restoring a run's folder from its mirror. If it is killed, the same command does the rest."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.checkpoint.checkpoint_format import describe_file
from tuner.core import atomic_files
from tuner.core.store import Store
from tuner.errors import UserError
from tuner.run.mirror import contents
from tuner.run.mirror.contents import BEST_WEIGHTS, CHECKPOINTS, RECORD, SUMMARY
from tuner.run.mirror.index import Index
from tuner.run.output.run_folder import CARD, RunFolder

log = logging.getLogger("tuner")


class _Damaged(Exception):
    """A file of the mirror is missing, or is not as it was uploaded."""


def is_ahead(index: Index, folder: RunFolder) -> bool:
    """Whether the mirror has got further than the folder, as when the run went on on another machine."""
    local = [contents.step_of(name, CHECKPOINTS) or 0 for name in contents.saved_steps(folder, CHECKPOINTS)]
    return _progress(list(index.steps(CHECKPOINTS)), index.finished_at) > _progress(local, contents.finished_at(folder))


def _progress(saved_steps: list[int], finished_at: int | None) -> tuple[int, int]:
    return max([*saved_steps, finished_at or 0]), finished_at or 0


def undo(folder: RunFolder) -> None:
    """Remove the copy of a run that turned out to be another's. The record goes last, so that a kill harms nothing."""
    paths = [folder.root / name for name in atomic_files.read_json(folder.restored).get("files", [])]
    for path in paths:
        path.unlink(missing_ok=True)
    for parent in sorted({parent for path in paths for parent in path.parents if folder.root in parent.parents})[::-1]:
        with suppress(OSError):  # it holds something else
            parent.rmdir()
    folder.record.unlink()
    folder.restored.unlink()


class Download:
    """The folder is locked. What proves to be damaged is set aside in `index`, for the next commit."""

    def __init__(self, store: Store, index: Index, folder: RunFolder) -> None:
        self._store, self._index, self._folder = store, index, folder

    def run(self, named: str | None) -> None:
        """`named` is a checkpoint that is wanted beside the newest."""
        index, folder = self._index, self._folder
        exports = list(filter(contents.is_export, index.folders))
        saved = [list(index.steps(parent).values()) for parent in (BEST_WEIGHTS, CHECKPOINTS)]
        extra = [named] if named in saved[1] else []
        self._check_room([*exports, *extra, *(names[0] for names in saved if names)])
        if not folder.read_record():
            every = [name for name in index.own_paths() if name != RECORD and not (folder.root / name).exists()]
            atomic_files.replace_file(folder.restored, atomic_files.json_bytes({"files": sorted(every)}))
            atomic_files.replace_file(folder.record, atomic_files.json_bytes(index.record))
        # What `is_ahead` looks at comes last.
        for name in exports:
            self._restore_folder(name)
        for name in filter(contents.is_single_file, list(index.files)):
            if name not in (RECORD, SUMMARY):
                self._restore_file(name)
        for names in (extra, *saved):
            next(filter(self._restore_folder, names), None)
        if SUMMARY in index.files:
            self._restore_file(SUMMARY)

    def _check_room(self, names: list[str]) -> None:
        missing = (self._index.folders[name] for name in set(names) if not (self._folder.root / name).exists())
        needed = sum(file["bytes"] for folder in missing for file in folder.files.values())
        if needed > (free := shutil.disk_usage(self._folder.root).free):
            raise UserError(
                f"Restoring the run from {self._store.shown} needs {needed / 2**30:,.1f} GiB, and the disk of "
                f"{self._folder.root} has {free / 2**30:,.1f} GiB free.\nMake room, or set another output_dir."
            )

    def _restore_folder(self, name: str) -> bool:
        mirrored, destination = self._index.folders[name], self._folder.root / name
        if contents.id_of(destination) == mirrored.id:
            return True
        try:
            with atomic_files.assembling(destination) as partial:
                for file, expected in mirrored.files.items():
                    is_card = Path(file).name == CARD and contents.is_export(name)  # those are updated in place
                    self._fetch(f"{name}/{file}", partial / file, None if is_card else expected)
                if destination.exists() and contents.is_export(name):
                    self._folder.set_export_aside(destination)
                self._folder.set_aside(destination)
                atomic_files.publish(partial, destination)
        except _Damaged as damage:
            log.warning(f"{self._store.shown}/{name} is damaged: {damage}. Skipping it.")
            self._index.set_aside(name)
            return False
        log.info(f"Restored {destination} from {self._store.shown}.")
        return True

    def _restore_file(self, name: str) -> None:
        destination, expected = self._folder.root / name, self._index.files[name]
        if destination.exists() and (name.startswith("eval/") or describe_file(destination) == expected):
            return
        partial = atomic_files.partial_path(destination)
        try:
            # A log may be newer than the index, but rows never change.
            self._fetch(name, partial, expected if name.startswith("rows/") else None)
        except _Damaged as damage:
            log.warning(f"{self._store.shown} is damaged: {damage}. Skipping it.")
            partial.unlink(missing_ok=True)
            self._index.leftovers.append(name)
            del self._index.files[name]
            return
        self._folder.set_aside(destination)
        atomic_files.publish(partial, destination)

    def _fetch(self, name: str, file: Path, expected: dict[str, Any] | None) -> None:
        with self._store.explained("restored"), suppress(FileNotFoundError):
            file.unlink(missing_ok=True)
            self._store.download(name, file)
        if not file.is_file():
            raise _Damaged(f"{name} is missing")
        if expected is not None and describe_file(file) != expected:
            raise _Damaged(f"{name} does not match its checksum")
