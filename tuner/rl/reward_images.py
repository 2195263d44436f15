"""A step's images as a reward function gets them in TRL: decoded, in columns and in the prompts' parts."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from tuner.core.terminal import printable
from tuner.data.images.image_file import ImageFile
from tuner.data.images.shown import in_parts
from tuner.data.images.store import StoredPicture
from tuner.data.notes import RowError
from tuner.errors import RunError
from tuner.rl.rollout import PromptRow

IMAGE_COLUMNS = ("image", "images")


def files_of(prompt: PromptRow) -> list[ImageFile]:
    """A rehearsal's random pictures have none."""
    return [span.picture.file for span in prompt.images if isinstance(span.picture, StoredPicture)]


def image_keywords(prompts: Sequence[PromptRow]) -> dict[str, list[Any]]:
    """`prompts`; `images`, a list for each of them; and `image`, its first one or None. Each image is decoded once."""
    from tuner.data.images.decoding import decode  # needs the extra `vision`

    decoded = cache(decode)
    try:
        images = [[decoded(file) for file in files_of(prompt)] for prompt in prompts]
    except RowError as error:
        raise RunError(printable(f"{error}\nPut it back as it was, then run the same command again.")) from None
    return {
        "prompts": [
            each.prompt if isinstance(each.prompt, str) else in_parts(each.prompt, own)
            for each, own in zip(prompts, images, strict=True)
        ],
        "images": images,
        "image": [next(iter(own), None) for own in images],
    }
