"""The images of rows that are saved into a run's folder, where a path from the working directory would lead nowhere."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.config.schema.data import COLUMN_ALIASES
from tuner.core import atomic_files
from tuner.core.image_formats import file_bytes, has_image_suffix, is_pil_image, paths_in, suffix_for

_FOLDER = "images"  # beside the rows
_IMAGE_KEY = re.compile(r"image|img|picture|photo|screenshot|scan", re.IGNORECASE)
_FILE_KEY = re.compile(r"file|path", re.IGNORECASE)  # which may hold other files, or be the answer to learn
_WITHIN_AN_IMAGE = ("image", "image_url", "url", "path")
_TEXT_KEYS = ("content", "text", "value")


class SavedImages:
    """Pillow's images and raw bytes become files, named by their content."""

    def __init__(self, rows_folder: Path) -> None:
        self.folder = rows_folder / _FOLDER
        self.new_files: list[Path] = []

    def reference(self, value: Any, is_absolute: bool) -> dict[str, Any] | None:
        """What JSON holds in its place, as `datasets` spells an image's path. None if it is no image."""
        if is_pil_image(value):
            value = file_bytes(value)
        if not (isinstance(value, bytes) and (suffix := suffix_for(value))):
            return None
        path = self.folder / f"{hashlib.sha256(value).hexdigest()[:32]}{suffix}"
        if not path.exists():
            self.folder.mkdir(exist_ok=True)
            atomic_files.replace_file(path, value)
            self.new_files.append(path)
        return {"bytes": None, "path": str(path.absolute()) if is_absolute else f"{_FOLDER}/{path.name}"}


@dataclass(frozen=True)
class ImagePaths:
    """Makes the paths of a section's images absolute, unless its `image_dir` says where they start."""

    has_image_dir: bool = False
    column_map: Mapping[str, str] = field(default_factory=dict)

    def may_be_in(self, column: str, arrow_type: str) -> bool:
        text = f"{column} {arrow_type}"
        return self._part(column) == "image" or bool(_IMAGE_KEY.search(text) or _FILE_KEY.search(text) or "url" in text)

    def anchored(self, column: str, cell: Any) -> Any:
        """The cell, with absolute paths: in a column of images, and in a message's parts."""
        if self.has_image_dir:
            return cell
        part = self._part(column)
        if part == "image" or (part is None and _IMAGE_KEY.search(column)):
            return _absolute(cell, must_exist=False)
        if part is None and _FILE_KEY.search(column):
            return _absolute(cell, must_exist=True)
        return _in_messages(cell)

    def _part(self, column: str) -> str | None:
        parts = (part for part, name in self.column_map.items() if name.casefold() == column.casefold())
        return next((COLUMN_ALIASES.get(part, part) for part in parts), None)


def _absolute(value: Any, must_exist: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_absolute(each, must_exist) for each in value]
    if isinstance(value, dict) and not value.get("bytes"):
        return {key: _absolute(each, must_exist) if key in _WITHIN_AN_IMAGE else each for key, each in value.items()}
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(text, str) and has_image_suffix(text)) or "://" in text or text.startswith(("~", "[")):
        return value
    paths = [Path(name).absolute() for name in paths_in(text)]
    return value if must_exist and not all(map(os.path.isfile, paths)) else ";".join(map(str, paths))


def _in_messages(value: Any) -> Any:
    if isinstance(value, list):
        return [_in_messages(each) for each in value]
    if not (isinstance(value, dict) and value.keys() & {"role", "from"}):
        return value
    changed = {key: _absolute(value[key], must_exist=False) for key in ("image", "images") if key in value}
    for key in _TEXT_KEYS:
        if isinstance(value.get(key), list):
            changed[key] = [
                _absolute(part, must_exist=False) if isinstance(part, dict) else part for part in value[key]
            ]
    return value | changed
