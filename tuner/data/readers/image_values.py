"""What a row gives as an image, into an `ImageFile`: a path, a data: URL, bytes or a Pillow image. Never a fetch."""

import base64
import os
import re
import stat
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from tuner.core.image_formats import file_bytes, has_image_suffix, is_pil_image, paths_in, suffix_for
from tuner.data.images.image_file import ImageFile, check_bytes
from tuner.data.notes import RowError, excerpt
from tuner.data.readers.image_parts import ENCODED_KEYS, VALUE_KEYS
from tuner.data.readers.values import is_missing, parse_cell
from tuner.data.token_cache import hash_file

Stamp = list[int] | None
_URL = re.compile(r"[a-z][a-z0-9+.-]+(://|::)", re.IGNORECASE)
_BASE64 = re.compile(r"(/9j/|iVBORw0K|R0lGOD|UklGR)[A-Za-z0-9+/\s]{24}")  # how JPEG, PNG, GIF and WebP begin
_HOLDS_A_LIST = re.compile(r"""\[\s*(["'{\]]|None|null)|\{\s*["']""")
_EMBEDDED = "that the row holds"
_FILES_KEPT = 50_000
_CLOCK_TICK_NS = 2_000_000_000  # of the coarsest file systems


def listed_images(value: Any) -> list[Any]:
    """The images in a cell. A table holds several as a list, or as paths between commas, semicolons or bars."""
    if isinstance(value, str):
        value = value.strip()
        if _HOLDS_A_LIST.match(value):
            value = parse_cell(value, "The list of images")
        elif has_image_suffix(value):
            value = paths_in(value)
    elif hasattr(value, "tolist") and getattr(value, "ndim", 0) == 1:
        value = value.tolist()
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if not _is_blank(each)]


def _is_blank(value: Any) -> bool:
    if isinstance(value, dict):
        return all(each is None for each in value.values())
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def is_embedded(value: Any) -> bool:
    """Whether a cell surely holds an image, whatever its column is called."""
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, dict) and value and value.keys() <= {"bytes", "path"}:
        content, path = value.get("bytes"), value.get("path")
        is_named = "bytes" in value and has_image_suffix(str(path))
        return is_named or (isinstance(content, bytes) and suffix_for(content) is not None)
    return is_pil_image(value)


def names_an_image(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, dict):
        return bool(value.get("bytes")) or names_an_image(value.get("path"))
    if isinstance(value, str):
        return has_image_suffix(value.rstrip("]\"' ")) or value.startswith("data:image/") or bool(_BASE64.match(value))
    return isinstance(value, bytes | os.PathLike) or is_pil_image(value)


def is_url(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return isinstance(value, str) and bool(_URL.match(value))


def path_of(folder: Path, name: str) -> Path:
    path = folder / os.path.expanduser(name)  # noqa: PTH111  (Path raises on an unknown ~user)
    if "\\" in name and not os.path.exists(path):  # noqa: PTH110
        return folder / name.replace("\\", "/")  # the table was saved on Windows
    return path


def stamp_of(path: Path) -> Stamp:
    """Equal for as long as the file is unchanged. None where that can't be told, as for one that was just written."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def hash_image(path: Path) -> str:
    """Raises RowError."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise RowError(f"The image {path} is not a file.")
        check_bytes(status.st_size, str(path))
        return hash_file(path)
    except FileNotFoundError:
        raise RowError(f"The image {path} does not exist.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RowError(f"The image {excerpt(str(path), 200)} cannot be read: {cause}.") from None


class ImageFinder:
    def __init__(self, folders: Sequence[Path], in_files: bool = True) -> None:
        """`folders` has, for each data file, the folder at which its relative paths start.

        Without `in_files`, the user gives the paths directly, and a message has no advice about data files.
        """
        self._folders, self._in_files = folders, in_files
        self._hashed = lru_cache(_FILES_KEPT)(self._hash)
        # Told of each file that is looked for: the data file's index, the path there, its stamp, and its hash if any.
        self.watcher: Callable[[int, str, Stamp, str | None], None] = lambda *_: None

    def find(self, value: Any, data_file: int = 0) -> ImageFile:
        """Raises RowError."""
        if isinstance(value, ImageFile):
            return value
        if isinstance(value, dict):
            key = next((key for key in VALUE_KEYS if value.get(key) is not None and value[key] != ""), None)
            if key in ENCODED_KEYS and isinstance(value[key], str) and not value[key].startswith("data:"):
                return _from_base64(value[key])
            if key is not None:
                return self.find(value[key], data_file)
        elif isinstance(value, bytes | bytearray):
            return ImageFile.of_bytes(bytes(value), _EMBEDDED)
        elif isinstance(value, str | os.PathLike):
            return self._from_text(os.fspath(value).strip(), data_file)
        elif is_pil_image(value):
            try:
                return ImageFile.of_bytes(file_bytes(value), _EMBEDDED)
            except (OSError, ValueError) as error:
                raise RowError(f"The image {_EMBEDDED} cannot be read: {error}.") from None
        raise RowError(f"The image is {excerpt(value)}, not a path, a data: URL or an image's bytes.")

    def _from_text(self, text: str, data_file: int) -> ImageFile:
        if text[:5].lower() == "data:":
            header, _, content = text.partition(",")
            if header.lower().endswith(";base64"):
                return _from_base64(unquote(content))
            return ImageFile.of_bytes(unquote_to_bytes(content.encode(errors="replace")), _EMBEDDED)
        if _BASE64.match(text) and not has_image_suffix(text):
            return _from_base64(text)
        if text[:7].lower() == "file://":
            text = unquote(text[7:])
        elif _URL.match(text):
            address = re.sub(r"(?<=//)[^/]*@|[?#].*", "", text)  # less whatever may be a secret
            raise RowError(
                f"The image is the URL {excerpt(address, 100)}, and a row never makes tune fetch one. "
                "Download the images, and give their paths."
            )
        return self._hashed(data_file, text)

    def _hash(self, data_file: int, name: str) -> ImageFile:
        path, digest = path_of(self._folders[data_file], name), None
        stamp = stamp_of(path)
        try:
            digest = hash_image(path)
        except RowError as error:
            if self._in_files and str(error).endswith("does not exist.") and not Path(name).is_absolute():
                raise RowError(
                    f"{error} A path starts at the data file's folder, or at KEY.image_dir. "
                    "To do without the images, list the other columns in KEY.columns."
                ) from None
            raise
        finally:
            self.watcher(data_file, name, stamp, digest)
        return ImageFile(digest, str(path), path.absolute(), named=(data_file, name))


def _from_base64(text: str) -> ImageFile:
    try:
        content = base64.b64decode(text + "==", altchars=b"-_" if "-" in text or "_" in text else None)
    except ValueError:
        raise RowError(f"The image {_EMBEDDED} is not valid base64: {excerpt(text, 30)}") from None
    return ImageFile.of_bytes(content, _EMBEDDED)
