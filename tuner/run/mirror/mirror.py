"""A launch's dealings with `sync_to` before it trains: whose mirror it is, restoring it, and claiming it."""

import os
import uuid
from pathlib import Path

from tuner.config import Config
from tuner.core import atomic_files
from tuner.core.store import Store
from tuner.errors import UserError
from tuner.run.mirror import download
from tuner.run.mirror.contents import CHECKPOINTS
from tuner.run.mirror.index import INDEX_FOLDER, IndexFile, TakenOver
from tuner.run.mirror.upload import Upload
from tuner.run.mirror.uploader import Uploader
from tuner.run.output.folder_lock import lock_folder
from tuner.run.output.run_folder import EARLIER_RUNS, PROBE, RECORD_KEY, RunFolder


class Mirror:
    """On rank 0. Making one refuses a place that this folder's run must not, or cannot, write to."""

    def __init__(self, cfg: Config) -> None:
        assert cfg.sync_to is not None
        self._cfg, self._folder = cfg, RunFolder(cfg.output_path)
        self._store = Store(cfg.sync_to, cfg.describe("sync_to"))
        self._check_place()
        with self._store.explained("read"):
            self._index_file = IndexFile(self._store)
            self._index = self._index_file.index
            self._check_owner()
        with self._store.explained("written to"):  # as uploading, restoring and pruning will
            probe = f"{INDEX_FOLDER}/{PROBE}_{uuid.uuid4().hex}"
            self._store.create(probe, b"probe")
            self._store.read(probe)
            self._store.remove(probe)

    def restore(self) -> bool:
        """Fill an empty folder, or one that the mirror has left behind. Returns whether it did."""
        cfg, folder, index = self._cfg, self._folder, self._index
        named, record = self._named_checkpoint(), folder.read_record()
        if not index.run_id or folder.foreign_entries():  # the claim refuses such a folder
            return False
        if record:
            lacks_named = named in index.folders and not (folder.root / str(named)).exists()
            is_behind = lacks_named or download.is_ahead(index, folder) or not folder.config.exists()
            if record[RECORD_KEY] != index.run_id or not is_behind:
                return False
        elif cfg.resume_from_checkpoint is False:
            raise UserError(
                f"{cfg.describe('resume_from_checkpoint')}, but {self._store.shown} already holds a run.\n"
                "Set a new sync_to, or resume_from_checkpoint=auto to continue it."
            )
        with atomic_files.writing(folder.root, UserError), lock_folder(cfg, folder):
            download.Download(self._store, index, folder).run(named)
        return True

    def refuse_another_training(self, changes: list[str]) -> None:
        """If what was restored differs from this launch, leave the folder as empty as it was. It is locked."""
        is_on_purpose = self._named_checkpoint() in self._index.folders
        is_only_a_copy = self._index.run_id is not None and self._folder.restored.exists()
        if not changes or is_on_purpose or not is_only_a_copy:
            return
        download.undo(self._folder)
        newest = next(iter(self._index.steps(CHECKPOINTS).values()), None)
        on_purpose = f", or add resume_from_checkpoint={self._folder.root / newest} to continue it" if newest else ""
        raise UserError(
            f"{self._store.described}, which holds a run that differs from this one:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"Set a new sync_to{on_purpose}."
        )

    def claim(self) -> Uploader:
        """From here on, an earlier launch that is still running uploads nothing. The folder is locked."""
        self._index.record = self._index.record or self._folder.read_record()
        with self._store.explained("written to"):
            try:
                self._index_file.commit(even_if_unchanged=True)
            except TakenOver:
                raise UserError(
                    f"{self._store.described}, to which another launch is writing now.\n"
                    "Wait for it or stop it, or set a new sync_to."
                ) from None
        return self._uploader()

    def complete(self, patience: float | None) -> None:
        """Send what the mirror of a finished run lacks, if anything. The folder is locked."""
        uploader = self._uploader() if self._index.run_id else self.claim()
        uploader.start()
        uploader.finish(patience)

    def _uploader(self) -> Uploader:
        self._folder.restored.unlink(missing_ok=True)
        upload = Upload(self._store, self._index_file, self._folder, self._cfg.keep_last_n_checkpoints)
        return Uploader(upload, self._store, self._folder.root)

    def _named_checkpoint(self) -> str | None:
        """By its name in the folder, where it may not be yet."""
        named = self._cfg.resume_from_checkpoint
        if isinstance(named, bool) or named == "auto":
            return None
        return os.path.relpath(Path(named).expanduser().resolve(), self._folder.root.resolve())

    def _check_place(self) -> None:
        if local := self._store.local_folder:
            mirror, root = local.resolve(), self._folder.root.resolve()
            if mirror.is_relative_to(root) or root.is_relative_to(mirror):
                raise UserError(
                    f"{self._store.described}, which overlaps output_dir.\nSet it to a place on other storage."
                )

    def _check_owner(self) -> None:
        record = self._folder.read_record()
        if not self._index.run_id:
            if others := [name for name in self._store.names_in() if name not in (INDEX_FOLDER, "lost+found")]:
                shown = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
                raise UserError(
                    f"{self._store.described}, which holds other files ({shown}).\n"
                    "Set sync_to to a new or empty place, one for each run."
                )
        elif record and self._index.run_id not in (record[RECORD_KEY], *record.get(EARLIER_RUNS, [])):
            raise UserError(
                f"{self._store.described}, which holds another run than {self._folder.root} does.\n"
                "Set a new sync_to for this run, or a new output_dir to continue that one."
            )
