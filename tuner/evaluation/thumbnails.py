"""Small copies of some held-out images, in one file beside the scores, so that a report needs only the run's folder."""

import base64
import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.core import atomic_files

if TYPE_CHECKING:  # tuner.data imports torch, which a report does not need
    from tuner.data.images.image_file import ImageFile

log = logging.getLogger("tuner")

SHOWN_IN_A_ROW = 4
_FILE = "thumbnails.json"
_KIND = "tune thumbnails"
_SIDE = 192  # pixels, at most
_MOST = {False: 96, True: 32}  # images of the rows that the last model got wrong, and of those that it got right
_JPEG = re.compile(r"/9j/[A-Za-z0-9+/]{1,60000}={0,2}")  # in base64. Pure noise takes about half of that


def digests_in(prompt: Sequence[Mapping[str, Any]]) -> list[str]:
    """Of the images in a prediction's prompt."""
    return [str(digest) for turn in prompt for digest in turn.get("images") or ()]


def write_thumbnails(folder: Path, predictions: Sequence[dict[str, Any]], files: Mapping[str, "ImageFile"]) -> None:
    """They replace those of an earlier evaluation, and no other file."""
    from tuner.data.notes import RowError

    path = folder / _FILE
    if path.exists() and atomic_files.read_json(path).get("kind") != _KIND:
        if files:
            log.warning(f"{path} is not one that tune wrote, so it stays, and the report will show no images.")
        return
    thumbnails = {}
    for digest in dict.fromkeys(_chosen(predictions)):
        with suppress(RowError):  # its file has changed since it was answered
            thumbnails[digest] = _thumbnail(files[digest])
    with atomic_files.writing(path):
        if thumbnails:
            atomic_files.replace_file(path, atomic_files.json_bytes({"kind": _KIND, "thumbnails": thumbnails}))
        else:
            path.unlink(missing_ok=True)


def read_thumbnails(folder: Path) -> dict[str, str]:
    """JPEG files in base64, by their images' hashes. The run may be anyone's, so all else is left out."""
    stored = atomic_files.read_json(folder / _FILE).get("thumbnails")
    found = stored.items() if isinstance(stored, dict) else ()
    return {digest: text for digest, text in found if isinstance(text, str) and _JPEG.fullmatch(text)}


def _chosen(predictions: Sequence[dict[str, Any]]) -> Iterator[str]:
    for correct, most in _MOST.items():
        rows = (digests_in(each["prompt"])[:SHOWN_IN_A_ROW] for each in predictions if each["correct"] == correct)
        yield from list(dict.fromkeys(digest for row in rows for digest in row))[:most]


def _thumbnail(file: "ImageFile") -> str:
    from tuner.data.images.decoding import decode  # needs the extra `vision`

    image, content = decode(file), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # a photo's comment is not for a page that gets passed on
    image.save(content, "JPEG", quality=75)
    return base64.b64encode(content.getvalue()).decode()
