"""Files and folders that appear whole or not at all, even across a power cut."""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuner.errors import RunError

PARTIAL_PATTERN = ".*.partial"
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def partial_path(path: Path) -> Path:
    """Where `path` is assembled. Beside it, so that the rename stays on one file system."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def writing(path: Path, ending: type[Exception] = RunError) -> Iterator[None]:
    """Turn a failure to write into one message."""
    try:
        yield
    except OSError as error:
        fix = "Free some space there" if error.errno in _FULL else "Make that place writable"
        raise ending(
            f"could not write {path}: {error.strerror or error}.\n"
            f"{fix}, then run the same command again. Whatever was saved before is whole."
        ) from error


@contextmanager
def assembling(folder: Path) -> Iterator[Path]:
    """An empty folder to fill and then `publish`; it is removed if that does not happen."""
    partial = partial_path(folder)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def publish(partial: Path, destination: Path) -> None:
    for path in [*partial.rglob("*"), partial]:
        _sync(path)
    partial.replace(destination)
    _sync(destination.parent)


def remove(folder: Path) -> None:
    """Rename first, so that a kill cannot leave half a folder under its real name."""
    shutil.rmtree(folder.rename(partial_path(folder)))


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def replace_file(path: Path, content: bytes) -> None:
    partial_path(path).write_bytes(content)
    publish(partial_path(path), path)


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file; empty if the file is missing or holds something else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
