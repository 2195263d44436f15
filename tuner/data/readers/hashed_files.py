"""Files whose hashes key the token cache, and which therefore must not change until their rows are read."""

from collections.abc import Iterable
from pathlib import Path

from tuner.core.terminal import printable
from tuner.data.token_cache import hash_file
from tuner.errors import UserError


class HashedFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)
        self._stamps = [_stamp(path) for path in self._paths]
        self.hashes = [hash_file(path) for path in self._paths]

    def check_unchanged(self) -> None:
        """The times show a change that was undone, and the hash shows one that a coarse clock missed."""
        for path, stamp, digest in zip(self._paths, self._stamps, self.hashes, strict=True):
            try:
                unchanged = _stamp(path) == stamp and hash_file(path) == digest
            except OSError:
                unchanged = False
            if not unchanged:
                raise UserError(
                    f"{printable(str(path))} changed while its rows were being read, so they were not used.\n"
                    "Run the same command again when nothing is writing to it."
                )


def _stamp(path: Path) -> tuple[int, int, int]:
    """No program can set the status-change time back, as it can the modification time."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
