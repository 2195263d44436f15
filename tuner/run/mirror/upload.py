"""Bringing a mirror up to date with the run's folder. At every moment, what its index lists can be resumed."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuner.checkpoint import checkpoint_format
from tuner.checkpoint.checkpoint_format import MANIFEST, describe_file
from tuner.core import atomic_files
from tuner.core.store import Store
from tuner.run.mirror import contents
from tuner.run.mirror.contents import BEST_WEIGHTS, CHECKPOINTS, FINAL, SUMMARY
from tuner.run.mirror.index import IndexFile, MirroredFolder, superseded
from tuner.run.output.run_folder import CARD, RECORD_KEY, RunFolder

log = logging.getLogger("tuner")

# Sent last, so that a program which reads the store without the index does not take half a folder for a whole one.
_OPENED_FIRST = (MANIFEST, "config.json", "adapter_config.json")


class Upload:
    """One thread calls `update`, and any may call `discard`."""

    def __init__(self, store: Store, index_file: IndexFile, folder: RunFolder, keep: int | None) -> None:
        self._store, self._folder, self._keep = store, folder, keep
        self._index_file, self._index = index_file, index_file.index
        self._lock = threading.Lock()
        self._held: set[Path] = set()  # checkpoints that the upload in progress needs
        self._pruned_while_held: set[Path] = set()
        self._damaged: set[str | None] = set()  # the ids of local checkpoints that fail their checksums
        self._arrived: dict[str, str] = {}  # of unfinished uploads: each file that is there, with its folder's id
        self._stamps: dict[str, tuple[int, int]] = {}  # each single file's size and time, when it was last looked at
        self._has_sent_checkpoint = False  # as in the run's folder, only a new checkpoint displaces old ones

    def discard(self, checkpoint: Path) -> bool:
        """As `checkpoint_format.discard`, but a checkpoint that is being uploaded goes once it has arrived."""
        with self._lock:
            if checkpoint not in self._held:
                return not checkpoint.exists() or checkpoint_format.discard(checkpoint)
            self._pruned_while_held.add(checkpoint)
            return True

    def update(self) -> list[str]:
        """Returns the checkpoints and exports that it sent; with none, the mirror is up to date.

        It sends one checkpoint at most, so that the newest never waits behind older ones. After a failure, the next
        call goes on from there.
        """
        self._survey()
        with tempfile.TemporaryDirectory(prefix="tune-") as scratch:
            return self._send_changes(Path(scratch))

    def _send_changes(self, scratch: Path) -> list[str]:
        # A summary that says "finished" is read before the exports are listed, and sent after them.
        finished_at = contents.finished_at(self._folder)
        summary = self._changed_copy(SUMMARY, scratch / SUMMARY)
        with self._holding_unsent() as (best, checkpoint):
            exports = [path.name for path in self._folder.exports() if contents.id_of(path)]
            epochs = [name for name in exports if name.startswith("epoch_")]
            self._move_set_aside()
            for name in contents.single_files(self._folder):
                if name != SUMMARY:
                    self._send_file(name, self._changed_copy(name, scratch / "copy"))
            # A resumed run never comes back to an earlier best or epoch, so those go before the checkpoint.
            in_order = [*best, *epochs, *checkpoint, *(name for name in exports if name not in epochs)]
            sent = [name for name in in_order if self._send_folder(name)]
        self._send_file(SUMMARY, summary)
        self._index.finished_at = finished_at
        self._prune()
        return sent

    @contextmanager
    def _holding_unsent(self) -> Iterator[tuple[list[str], list[str]]]:
        """The best weights and the newest checkpoint, each in a list that is empty if the mirror has it."""

        def is_sound(name: str) -> bool:
            return contents.id_of(self._folder.root / name) not in {None, *self._damaged}

        with self._lock:
            saved = filter(is_sound, contents.saved_steps(self._folder, CHECKPOINTS))
            checkpoint = [name for name in saved if name not in self._index.folders][:1]
            best = list(filter(is_sound, contents.saved_steps(self._folder, BEST_WEIGHTS)))[:1]
            best = [name for name in best if not self._is_mirrored(name)]
            self._held = {self._folder.root / name for name in best + checkpoint}
        try:
            yield best, checkpoint
        finally:
            with self._lock:
                self._held = set()
                while self._pruned_while_held:
                    checkpoint_format.discard(self._pruned_while_held.pop())

    def _is_mirrored(self, name: str) -> bool:
        mirrored = self._index.folders.get(name)
        return mirrored is not None and mirrored.id == contents.id_of(self._folder.root / name)

    def _survey(self) -> None:
        """Forget what has been lost from the store, and set aside what the run has left behind."""
        index, record = self._index, self._folder.read_record()
        sizes = {name: details["size"] for name, details in self._store.files_under().items()}
        for path in index.own_paths().difference(sizes, index.leftovers):
            if (size := self._store.size(path)) is not None:
                sizes[path] = size
        for name, folder in list(index.folders.items()):
            is_whole = all(
                sizes.get(f"{name}/{file}") == expected["bytes"] or Path(file).name == CARD
                for file, expected in folder.files.items()
            )
            if not any(path in sizes for path in index.paths_of(name)):
                del index.folders[name]
            elif not (is_whole or name.startswith("superseded/")):
                self._set_aside(name)
        index.files = {name: expected for name, expected in index.files.items() if name in sizes}
        if index.run_id != record[RECORD_KEY]:  # it went back to a named checkpoint, or began again
            # The mirror's earlier checkpoints lead up to the named one only if the mirror has that one too.
            origin, ids = record["origin"], [index.folders[name].id for name in index.steps(CHECKPOINTS).values()]
            shared_until = origin["step"] if origin and origin["id"] in ids else -1
            for name in list(index.folders):
                step = contents.step_of(name, CHECKPOINTS)
                is_shared = self._is_mirrored(name) or (step is not None and step <= shared_until)
                if not (is_shared or name.startswith("superseded/")):
                    self._set_aside(name)
            index.record, index.finished_at = record, None

    def _set_aside(self, name: str) -> None:
        index = self._index
        index.set_aside(name)
        if name == FINAL:  # scores go with their model, or they would pass for its successor's
            index.finished_at = None
            scores = [file for file in index.files if file.startswith("eval/")]
            if scores:
                index.folders["eval"] = MirroredFolder("", {file[5:]: index.files.pop(file) for file in scores})
                index.set_aside("eval")

    def _move_set_aside(self) -> None:
        """Copy to superseded/ what the index already lists there, which frees its place."""
        for name, folder in self._index.folders.items():
            if folder.moving_from:
                self._index_file.commit()
                paths = self._index.paths_of(name)
                for path, file in zip(paths, folder.files, strict=True):
                    with suppress(FileNotFoundError):
                        self._store.copy(path, f"{name}/{file}")
                folder.moving_from = None
                self._index.leftovers += paths

    def _changed_copy(self, name: str, copy: Path) -> Path | None:
        """A copy, since a log grows while it is sent. None if the mirror has the file as it is."""
        with suppress(FileNotFoundError):
            status = (self._folder.root / name).stat()
            stamp = (status.st_size, status.st_mtime_ns)
            if self._stamps.get(name) != stamp or name not in self._index.files:
                shutil.copyfile(self._folder.root / name, copy)
                if describe_file(copy) != self._index.files.get(name):
                    return copy
                self._stamps[name] = stamp
        return None

    def _send_file(self, name: str, copy: Path | None) -> None:
        if copy is None:
            return
        if name not in self._index.files and name not in self._index.leftovers:
            # All new files at once, since there may be thousands of pictures.
            self._reserve([each for each in contents.single_files(self._folder) if each not in self._index.files])
        self._index_file.check_held()
        self._store.upload(copy, name)
        self._index.files[name] = describe_file(copy)

    def _send_folder(self, name: str) -> bool:
        source = self._folder.root / name
        id_, manifest = contents.id_of(source), atomic_files.read_json(source / MANIFEST)
        if id_ is None:  # it has just been set aside
            return False
        if name in self._index.folders:
            if self._index.folders[name].id == id_:
                self._update_cards(name)
                return False
            self._set_aside(name)
            self._move_set_aside()
        names = [*manifest["files"], MANIFEST] if manifest else contents.files_in(source)
        files = {file: describe_file(source / file) for file in names if (source / file).is_file()}
        if manifest and files != manifest["files"] | {MANIFEST: files.get(MANIFEST)}:
            self._damaged.add(id_)
            raise OSError(f"{source} is damaged, and will be left out")
        paths = {f"{name}/{file}": file for file in sorted(files, key=lambda file: Path(file).name in _OPENED_FIRST)}
        self._reserve(list(paths))
        for path, file in paths.items():
            if self._arrived.get(path) != id_:
                self._index_file.check_held()
                self._store.upload(source / file, path)
                self._arrived[path] = id_
        self._arrived.clear()
        stored = self._store.files_under(name)
        if id_ != contents.id_of(source):
            raise OSError(f"{name} changed while it was being uploaded")
        for path, file in paths.items():
            if stored.get(path, {}).get("size") != files[file]["bytes"]:
                raise OSError(f"{path} did not arrive whole")
        self._index.folders[name] = MirroredFolder(id_, files, in_doubt=bool(manifest.get("skipped_in_a_row")))
        self._has_sent_checkpoint |= contents.step_of(name, CHECKPOINTS) is not None
        self._commit()
        return True

    def _update_cards(self, name: str) -> None:
        """Scores are written into an export's card later."""
        files = self._index.folders[name].files
        for file in files:
            card = self._folder.root / name / file
            if card.name == CARD and card.is_file() and (described := describe_file(card)) != files[file]:
                self._index_file.check_held()
                self._store.upload(card, f"{name}/{file}")
                files[file] = described

    def _reserve(self, paths: list[str]) -> None:
        """List files before they are written, so that a later launch may clear away half an upload."""
        new = set(paths) - self._index.own_paths()
        parents = {path.rpartition("/")[0] for path in new}
        present = {f"{parent}/{name}".lstrip("/") for parent in parents for name in self._store.names_in(parent)}
        for path in sorted(new & present):
            place = superseded(path)
            self._index_file.check_held()
            self._store.copy(path, place)
            log.warning(f"{self._store.shown}/{path} was not written by this run. It is now at {place}.")
        self._index.leftovers += sorted(new)
        self._commit()

    def _commit(self) -> None:
        index = self._index
        whole = {*index.files, *(path for name in index.folders for path in index.paths_of(name))}
        index.leftovers = [path for path in index.leftovers if path not in whole]
        self._index_file.commit()

    def _prune(self) -> None:
        """Only whole checkpoints count towards those that are kept, and the index lets go of one before it goes."""
        index = self._index
        checkpoints, origin = list(index.steps(CHECKPOINTS).values()), index.record.get("origin") or {}
        may_prune = (
            self._keep and self._has_sent_checkpoint and checkpoints and not index.folders[checkpoints[0]].in_doubt
        )
        outdated = checkpoints[self._keep :] if may_prune else []
        bests = list(index.steps(BEST_WEIGHTS).values())
        for name in outdated + (bests if any(map(self._is_mirrored, bests)) else []):
            # What the run's own pruning spares, or has yet to reach, stays here too.
            if not (self._folder.root / name).exists() and index.folders[name].id != origin.get("id"):
                index.drop(name)
        self._commit()
        for path in sorted(index.leftovers, key=lambda path: Path(path).name not in _OPENED_FIRST):
            self._index_file.check_held()
            self._store.remove(path)
        index.leftovers = []
        self._arrived.clear()
        self._commit()
