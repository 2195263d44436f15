"""What `tune data` says about images."""

import re
from typing import Any

import numpy as np

from tuner.data.notes import counted
from tuner.data.splits import Selection


def image_count(selection: Selection) -> int:
    """Of different images."""
    return len(_used(selection))


def describe_images(selection: Selection) -> str:
    images = _used(selection)
    pixels = images["width"].astype(np.int64) * images["height"]
    smallest, largest = (f"{images['width'][at]} x {images['height'][at]}" for at in (pixels.argmin(), pixels.argmax()))
    fewest, most = int(images["tokens"].min()), int(images["tokens"].max())
    sizes = smallest if smallest == largest else f"{smallest} to {largest}"
    tokens = counted(most, "token") if fewest == most else f"{fewest:,} to {most:,} tokens"
    return f"{counted(len(images), 'image')} of {sizes} pixels, {tokens} each"


def _used(selection: Selection) -> np.ndarray:
    table = selection.corpus.images
    if table is None:
        return np.empty(0)
    return table.images[np.unique(table.spans["image"][np.isin(table.spans["sequence"], selection.sequences)])]


def images_of_sequence(selection: Selection, sequence: int) -> list[dict[str, Any]]:
    if (table := selection.corpus.images) is None:
        return []
    return [
        {
            "file": table.file(index).name,
            **{name: int(table.images[name][index]) for name in ("width", "height", "tokens")},
            "start": start,
            "stop": stop,
        }
        for _, index, start, stop in table.spans_of(sequence).tolist()
    ]


def shortened(text: str, token: str) -> str:
    """With each run of an image's placeholders written once, and counted."""
    return re.sub(f"(?:{re.escape(token)}){{2,}}", lambda run: f"{token}*{len(run[0]) // len(token)}", text)
