"""A conversation with images into the tokens that a model answers, exactly as training would show it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuner.config.schema.data import RowsConfig
from tuner.core.images import ImageSpan
from tuner.data.images.placeholders import expanded, find_spans
from tuner.data.notes import Place
from tuner.data.readers.image_rows import ImageRows, images_in, refuse_images
from tuner.data.readers.image_values import ImageFinder, listed_images
from tuner.data.readers.messages import Message, read_messages
from tuner.data.tokenizer import Tokenizer


class _Text(NamedTuple):
    text: str


def with_images(messages: Sequence[Any], images: Any = (), folder: Path = Path()) -> list[Message]:
    """Messages as a user writes them, with their images found, as the readers give them. Raises RowError.

    `images` fills their placeholders, as a row's column would. Relative paths start at `folder`.
    """
    read = read_messages(list(messages))
    ImageRows(RowsConfig(), ImageFinder([folder])).place(read, listed_images(images), Place(0, 1))
    return read


def prompt_tokens(
    tokenizer: Tokenizer, messages: Sequence[Message], text: str, encode: Callable[[str], list[int]]
) -> tuple[list[int], list[ImageSpan]]:
    """The tokens of `text`, which the chat template made of `messages`, and the images among them. Raises RowError.

    Each image is decoded here to check it, and again when the model asks its `Picture` for pixels or features.
    """
    store = tokenizer.images
    if store is None:
        refuse_images(messages)
    if store is None or not (files := images_in(messages)):
        return encode(text), []
    processor = store.processor
    layouts = [processor.layout(file) for file in files]
    tokens = encode(expanded([_Text(text)], processor.tokens.replaced, layouts)[0].text)
    spans, _ = find_spans(np.array(tokens), processor.token_id, [layout.tokens for layout in layouts])
    found = zip(files, layouts, spans, strict=True)
    return tokens, [ImageSpan(store.picture(file, layout.grid), *span) for file, layout, span in found]
