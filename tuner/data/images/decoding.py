"""An image's bytes into the picture that a person sees: upright, in RGB, and on white where it is transparent."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from tuner.data.images.image_file import MAX_PIXELS, ImageFile
from tuner.data.notes import RowError

# Pillow knows more, but would hand some of them, such as EPS, to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_TO_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ON_ITS_SIDE = (5, 6, 7, 8)
_PREVIEW = 1  # the bit of a TIFF frame's NewSubfileType that marks a smaller copy of another


def decode(file: ImageFile) -> Image.Image:
    """Of an animation, the first frame. Raises RowError."""
    with _opened(file) as image:
        return _as_rgb(_upright(image))


def checked_size(file: ImageFile) -> tuple[int, int]:
    """The width and height that `decode` gives. It reads all the data, to find a damaged file. Raises RowError."""
    with _opened(file) as image:
        if image.format not in ("JPEG", "MPO"):
            return _as_rgb(_upright(image)).size
        width, height = image.size
        image.draft(None, (1, 1))  # several times quicker, at an eighth of the size
        image.load()
        return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE else (width, height)


@contextmanager
def _opened(file: ImageFile) -> Iterator[Image.Image]:
    content = file.read()
    too_large = f"The image {file.name} has more than {MAX_PIXELS:,} pixels, the most that is read. Scale it down."
    try:
        Image.init()
        with Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise RowError(too_large)
            if image.format == "TIFF" and _has_second_page(image):
                raise RowError(f"The image {file.name} has several pages. Save each page as an image of its own.")
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RowError(too_large) from None
    except UnidentifiedImageError:
        raise RowError(f"The image {file.name} {_what_else(content)}") from None
    except RowError:
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise RowError(f"The image {file.name} is damaged: {str(error).rstrip('.')}.") from None


def _what_else(content: bytes) -> str:
    if not content:
        return "is an empty file."
    if content.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the image. Run `git lfs pull`."
    return "is damaged, or is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, JPEG 2000 or PPM file. Save it as one."


def _has_second_page(image: Image.Image) -> bool:
    try:
        image.seek(1)
    except EOFError:
        return False
    is_page = not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW
    image.seek(0)
    return is_page


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on those that cameras got wrong."""
    image.load()  # a TIFF turns upright as it loads, and drops its orientation
    turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    upright = image.copy() if turn is None else image.transpose(turn)
    for key in ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"):  # or a reward might turn it again
        upright.info.pop(key, None)
    return upright


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.mode == "LAB":
        lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, lab, srgb, outputMode="RGB")  # type: ignore[return-value]
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")  # type: ignore[return-value]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves a 16-bit scan nearly all white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    # Files of 32-bit numbers don't say which value is white.
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((each for each in whites if values.max() <= each), values.max())
    grey = np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8)
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey)
