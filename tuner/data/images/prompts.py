"""A conversation with images into the tokens that a model answers, exactly as training would show it."""

from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuner.config.schema.data import RowsConfig
from tuner.core.images import ImageSpan
from tuner.data.images.image_file import ImageFile
from tuner.data.images.placeholders import expanded, find_spans
from tuner.data.images.processor import ImageLayout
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
    ImageRows(RowsConfig(), ImageFinder([folder], in_files=False)).place(read, listed_images(images), Place(0, 1))
    return read


def may_name_images(message: Message) -> bool:
    """Whether a message is as a user writes it, with parts or images, and so has to go through `with_images`."""
    images = [*listed_images(message.get("image")), *listed_images(message.get("images"))]
    return isinstance(message.get("content"), list) or not all(isinstance(each, ImageFile) for each in images)


def prompt_tokens(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    text: str,
    encode: Callable[[str], list[int]],
    known: MutableMapping[str, ImageLayout],
) -> tuple[list[int], list[ImageSpan]]:
    """The tokens of `text`, which the chat template made of `messages`, and the images among them. Raises RowError.

    An image is decoded to check it, unless its hash is in `known`, to which it is then added.
    """
    store = tokenizer.images
    if store is None:
        refuse_images(messages)
    if store is None or not (files := images_in(messages)):
        return encode(text), []
    processor = store.processor
    for file in files:
        if file.digest not in known:
            known[file.digest] = processor.layout(file)
    layouts = [known[file.digest] for file in files]
    tokens = encode(expanded([_Text(text)], processor.tokens.replaced, layouts)[0].text)
    spans, _ = find_spans(np.array(tokens), processor.token_id, [layout.tokens for layout in layouts])
    found = zip(files, layouts, spans, strict=True)
    return tokens, [ImageSpan(store.picture(file, layout.grid), *span) for file, layout, span in found]
