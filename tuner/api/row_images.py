"""The images of rows that are saved into a run's folder, where a path from the working directory would lead nowhere."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from tuner.core import atomic_files
from tuner.core.image_formats import file_bytes, has_image_suffix, is_pil_image, suffix_for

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

    def reference(self, value: Any) -> dict[str, Any] | None:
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
        return {"bytes": None, "path": f"{_FOLDER}/{path.name}"}


def may_name_images(text: str) -> bool:
    """Of a column's name, or of its Arrow type as text."""
    return bool(_IMAGE_KEY.search(text) or _FILE_KEY.search(text) or "url" in text)


def with_absolute_paths(column: str, value: Any) -> Any:
    """A cell, in which each image's path is absolute: in a column of images, and in a message's parts."""
    if _IMAGE_KEY.search(column):
        return _absolute(value, must_exist=False)
    if _FILE_KEY.search(column):
        return _absolute(value, must_exist=True)
    return _in_messages(value)


def _absolute(value: Any, must_exist: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_absolute(each, must_exist) for each in value]
    if isinstance(value, dict) and not value.get("bytes"):
        return {key: _absolute(each, must_exist) if key in _WITHIN_AN_IMAGE else each for key, each in value.items()}
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(text, str) and has_image_suffix(text)) or "://" in text or text.startswith(("~", "[")):
        return value
    return value if must_exist and not os.path.isfile(text) else str(Path(text.strip()).absolute())  # noqa: PTH113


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
