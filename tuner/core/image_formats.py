"""The names of image files, and Pillow's images as the bytes of one. It imports neither torch nor Pillow."""

import io
import re
import sys
from typing import Any

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_STARTS = {
    **{".png": rb"\x89PNG", ".jpg": rb"\xff\xd8\xff", ".gif": rb"GIF8", ".webp": rb"RIFF....WEBP"},
    **{".bmp": rb"BM....\0{4}", ".tif": rb"II\*\0|MM\0\*", ".avif": rb"....ftypavi"},
}
_ORIENTATION = 0x0112  # its tag in EXIF
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm"),
    *(".heic", ".heif"),  # not read, but a column of them should be refused rather than left unused
)


def has_image_suffix(text: str) -> bool:
    return text.rstrip()[-5:].lower().endswith(_SUFFIXES)


def paths_in(text: str) -> list[str]:
    """Of a cell that ends in an image's suffix. It may list several, between commas, semicolons or bars."""
    names = re.split(r"\s*[,;|\n]\s*", text.strip())
    return names if all(map(has_image_suffix, names)) else [text.strip()]


def suffix_for(content: bytes) -> str | None:
    """By its first bytes. None if those are no image's."""
    return next((suffix for suffix, start in _STARTS.items() if re.match(start, content, re.DOTALL)), None)


def is_pil_image(value: Any) -> bool:
    """Without importing Pillow, which the caller has done if the value comes from it."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def file_bytes(image: Any) -> bytes:
    """Lossless, and with its EXIF orientation. The file that it came from will not do: it may have been drawn on."""
    content = io.BytesIO()
    options = {"format": "PNG", "compress_level": 1} if image.mode in _PNG_MODES else {"format": "TIFF"}
    image.load()  # a TIFF turns upright as it loads, and drops its orientation
    exif = type(image.getexif())()
    if orientation := image.getexif().get(_ORIENTATION):
        exif[_ORIENTATION] = orientation
    image.save(content, exif=exif, **options)
    return content.getvalue()
