"""What a mirror holds. Only what its index lists counts, and a folder is listed once all its files have arrived.

An index is never changed. Each new one takes the next number and is created exclusively, so a launch finds out when
another has written since it last looked.
"""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from tuner.core.store import Store, is_inside
from tuner.errors import UserError
from tuner.run.mirror.contents import step_of
from tuner.run.output.run_folder import RECORD_KEY

INDEX_FOLDER = ".mirror"
_FORMAT = 1
_KEPT = 3  # older indexes are deleted

Files = dict[str, dict[str, Any]]  # the size and the checksum of each, by name


class TakenOver(Exception):
    """Another launch has written to the mirror."""


@dataclass
class MirroredFolder:
    """A checkpoint or an export."""

    id: str
    files: Files
    in_doubt: bool = False  # a checkpoint that followed a skipped step
    moving_from: str | None = None  # where its files still are, after it was set aside


@dataclass
class Index:
    record: dict[str, Any] = field(default_factory=dict)  # run.json; empty while the mirror belongs to no run
    finished_at: int | None = None
    folders: dict[str, MirroredFolder] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    leftovers: list[str] = field(default_factory=list)
    """Files of ours that are part of nothing whole: pruned, or of an upload that has not ended."""

    @property
    def run_id(self) -> str | None:
        return self.record.get(RECORD_KEY)

    def steps(self, parent: str) -> dict[int, str]:
        """The names of the checkpoints in a parent, newest first."""
        found = {step: name for name in self.folders if (step := step_of(name, parent)) is not None}
        return dict(sorted(found.items(), reverse=True))

    def paths_of(self, name: str) -> list[str]:
        folder = self.folders[name]
        return [f"{folder.moving_from or name}/{file}" for file in folder.files]

    def own_paths(self) -> set[str]:
        return {*self.files, *self.leftovers, *(path for name in self.folders for path in self.paths_of(name))}

    def drop(self, name: str) -> None:
        self.leftovers += self.paths_of(name)
        del self.folders[name]

    def set_aside(self, name: str) -> None:
        """As in the run's folder, what a user may want goes to superseded/."""
        folder = self.folders.pop(name)
        folder.moving_from = name
        self.folders[superseded(name)] = folder


def superseded(name: str) -> str:
    return f"superseded/{uuid.uuid4().hex[:8]}/{name}"


class IndexFile:
    """One launch's hold on the index."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._launch = uuid.uuid4().hex
        numbers = self._numbers()
        self._number = self._attempted = max(numbers, default=0)
        # On a file system, a kill can leave the newest one half written.
        stored = next(filter(None, map(self._read, numbers)), None)
        self.index = self._checked(stored) if stored else Index()
        self._stored = asdict(self.index)

    def check_held(self) -> None:
        """Raises TakenOver."""
        newest = max(self._numbers(), default=0)
        if newest and newest != self._number:
            stored = self._read(newest)
            # A write of our own may have arrived although its answer did not, or have been cut short.
            if stored.get("launch") != self._launch and (stored or newest != self._attempted):
                raise TakenOver
            self._number = newest

    def commit(self, *, even_if_unchanged: bool = False) -> None:
        """Store the index as it is now. Raises TakenOver."""
        content = asdict(self.index)
        if content == self._stored and not even_if_unchanged:
            return
        self.check_held()
        self._attempted = self._number + 1
        stored = {"format": _FORMAT, "launch": self._launch, **content}
        try:
            self._store.create(_name_of(self._attempted), json.dumps(stored).encode())
        except FileExistsError:
            if self._read(self._attempted).get("launch") != self._launch:
                raise TakenOver from None
        self._number, self._stored = self._attempted, content
        if self._number > _KEPT:
            self._store.remove(_name_of(self._number - _KEPT))

    def _numbers(self) -> list[int]:
        matches = (re.fullmatch(r"index_(\d+)\.json", name) for name in self._store.names_in(INDEX_FOLDER))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _read(self, number: int) -> dict[str, Any]:
        with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
            stored = json.loads(self._store.read(_name_of(number)))
            return stored if isinstance(stored, dict) else {}
        return {}

    def _checked(self, stored: dict[str, Any]) -> Index:
        if stored.get("format") != _FORMAT:
            raise UserError(f"{self._store.described}, which a later version of tune has written.\nUpgrade tune.")
        with suppress(LookupError, TypeError, AttributeError):
            folders = {name: MirroredFolder(**folder) for name, folder in stored["folders"].items()}
            index = Index(stored["record"], stored["finished_at"], folders, stored["files"], stored["leftovers"])
            if index.run_id and all(map(is_inside, [*folders, *index.own_paths()])):
                return index
        raise UserError(
            f"{self._store.described}, whose index is damaged or lists files outside it.\nSet sync_to to a new place."
        )


def _name_of(number: int) -> str:
    return f"{INDEX_FOLDER}/index_{number}.json"
