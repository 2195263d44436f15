"""A conversation that has images, in the forms in which it leaves tune: for a log, and for a user's function."""

from collections.abc import Iterator, Sequence
from typing import Any

from tuner.data.images.image_file import MARK
from tuner.data.readers.image_rows import PLACEHOLDER
from tuner.data.readers.messages import Message


def logged_text(text: str) -> str:
    return MARK.sub(PLACEHOLDER, text)


def logged_messages(messages: Sequence[Message]) -> list[Message]:
    """Plain JSON: a message's text has `<image>` for each of its `images`, which are their hashes."""
    return [_logged(message) if message.get("images") else message for message in messages]


def _logged(message: Message) -> Message:
    digests = [mark[1:-1] for mark in MARK.findall(message["content"])]
    return {**message, "content": logged_text(message["content"]), "images": digests}


def in_parts(logged: Sequence[Message], images: Sequence[Any]) -> list[Message]:
    """As TRL gives a prompt with images to a reward: every content is a list of parts, which hold the `images`."""
    unplaced = iter(images)
    return [
        {key: value for key, value in message.items() if key != "images"} | {"content": list(_parts(message, unplaced))}
        for message in logged
    ]


def _parts(message: Message, unplaced: Iterator[Any]) -> Iterator[dict[str, Any]]:
    texts = message["content"].split(PLACEHOLDER) if message.get("images") else [message["content"]]
    for index, text in enumerate(texts):
        if index:
            yield {"type": "image", "image": next(unplaced)}
        if text:
            yield {"type": "text", "text": text}
