"""One launch at a time in an output folder."""

from contextlib import AbstractContextManager
from typing import Any

import filelock

from tuner.config import Config
from tuner.errors import UserError
from tuner.run.output.run_folder import RunFolder

_LOCK_PATIENCE = 3.0  # seconds; the workers of a killed launch take a moment to go


def lock_folder(cfg: Config, folder: RunFolder) -> AbstractContextManager[Any]:
    """Takes the lock at once. Leaving the result lets it go."""
    folder.root.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder.lock).acquire(timeout=_LOCK_PATIENCE)
    except filelock.Timeout:
        raise UserError(
            f"{cfg.describe('output_dir')}, which another run is using now.\n"
            "Wait for it or stop it, or set a new output_dir."
        ) from None
