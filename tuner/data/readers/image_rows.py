"""Which columns of a row hold its images, and where in the conversation each one goes."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from string import digits
from typing import Any, NamedTuple

from tuner.config.schema.data import COLUMN_ALIASES, RowsConfig
from tuner.data.images.image_file import MARK, MAX_IMAGES, ImageFile
from tuner.data.notes import FileName, Place, RowError, counted
from tuner.data.readers.columns import NAMES, RowFormat, among, find_column, listed, pasted, plain_name
from tuner.data.readers.image_parts import NO_TOWER, SLOT
from tuner.data.readers.image_values import ImageFinder, is_embedded, is_url, listed_images, names_an_image
from tuner.data.readers.messages import Message

PLACEHOLDER = "<image>"
_PLACES = re.compile(f"{SLOT}|{PLACEHOLDER}")
_IMAGE_NAME = re.compile(r"(image|img|picture|photo|screenshot|scan)s?((file)?(path|name)?|url)s?\d*")
_FILE_NAME = re.compile(r"(file(name|path)?|path)s?")  # `file_name`, as in an image folder's metadata.jsonl
_CAPTIONS = {*NAMES["completion"], "text", "caption", "description", "label", "class", "category", "transcription"}
_ID = re.compile(r"(id|idx|index)$")
_PROMPTS = {*NAMES["messages"], *NAMES["prompt"]}


class RowImages(NamedTuple):
    columns: tuple[str, ...] = ()
    values: Sequence[Any] = ()  # not yet looked for

    def without(self, row: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in row.items() if name not in self.columns} if self.columns else row

    def added_to(self, shape: RowFormat) -> RowFormat:
        """The shape of the whole row, from that of its other columns."""
        if not self.values:
            return shape
        columns = ", ".join(map(str, self.columns))
        named = columns if plain_name(columns) in ("image", "images") else f"image: {columns}"
        description = f"{shape.description.removesuffix(')')}, {named})"
        return shape._replace(columns={**shape.columns, "image": self.columns[0]}, description=description)


def image_folders(keys: RowsConfig, files: Sequence[FileName]) -> list[Path]:
    """Where each data file's relative paths start. For rows that are in no file, that is the working directory."""
    if keys.image_dir is not None:
        return [Path(keys.image_dir).expanduser()] * len(files)
    return [Path(file.name).parent if os.path.isfile(file.name) else Path() for file in files]  # noqa: PTH113


class ImageRows:
    """For a model with a vision tower."""

    def __init__(self, keys: RowsConfig, finder: ImageFinder) -> None:
        self._keys, self.finder = keys, finder
        self._mapped = {COLUMN_ALIASES.get(part, part): column for part, column in keys.column_map.items()}
        self._free = lru_cache(1000)(self._free_columns)
        # Columns such as `photo` that have held an image. A mistyped path there is then an error, and not text.
        self._held_images: set[str] = set()

    @staticmethod
    def of_files(keys: RowsConfig, files: Sequence[FileName]) -> "ImageRows":
        return ImageRows(keys, ImageFinder(image_folders(keys, files)))

    def in_columns(self, row: Mapping[str, Any]) -> RowImages:
        columns = self._image_columns(row)
        return RowImages(columns, [each for column in columns for each in listed_images(row[column])])

    def _free_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        """Those that play no other part, each with its plain name."""
        taken = {find_column(column, names) for column in self._mapped.values()}
        known = {name for synonyms in NAMES.values() for name in synonyms}
        free = (name for name in among(self._keys.columns, names) if name not in taken)
        return {name: plain_name(name) for name in free if plain_name(name) not in known}

    def _image_columns(self, row: Mapping[str, Any]) -> tuple[str, ...]:
        if "image" in self._mapped:
            column = find_column(self._mapped["image"], row)
            return () if column is None else (column,)
        if self._keys.format in ("text", "tokenized") or "text" in self._mapped or not (free := self._free(tuple(row))):
            return ()
        found = (
            [name for name in free if free[name] in ("image", "images")]
            or [name for name in free if is_embedded(row[name])]
            or [
                name
                for name in free
                if _IMAGE_NAME.fullmatch(free[name])
                and (name in self._held_images or names_an_image(row[name]) or is_url(row[name]))
            ]
            or [name for name in free if _FILE_NAME.fullmatch(free[name]) and names_an_image(row[name])]
        )
        if not found and (named := [name for name in free if names_an_image(row[name])]):
            found = named if _has_placeholder(row) else []
        if found:
            found = _with_numbered(found, free, row)
        filled = [name for name in found if listed_images(row[name])]
        if local := [name for name in filled if not is_url(row[name])]:
            filled = local  # an address beside the file only says where that came from
            self._held_images.update(local)
        elif filled and not self._mapped and _is_document(row):  # such as a news article, with the address of its photo
            return ()
        if len({free[name].rstrip(digits) for name in filled}) > 1:
            choice = pasted({**self._keys.column_map, "image": filled[0]})
            raise RowError(f"Both {filled[0]!r} and {filled[1]!r} could be the image. Choose with {choice}")
        return (*filled, *(name for name in found if not listed_images(row[name])))

    def caption_shape(self, row: Mapping[str, Any]) -> RowFormat | None:
        """For a row that has images and an answer, but no question: the images alone are the prompt."""
        names = among(self._keys.columns, row)
        if self._mapped.keys() & {"messages", "prompt"} or any(plain_name(name) in _PROMPTS for name in names):
            return None
        if "completion" in self._mapped:
            answers = [name for name in [find_column(self._mapped["completion"], row)] if name is not None]
        else:
            answers = [name for name in names if plain_name(name) in _CAPTIONS]
        if len(answers) != 1:
            if len(row) > 1 and not answers:
                return None
            guess = {**self._keys.column_map, "completion": next(iter(answers or row), "YOUR_COLUMN")}
            raise RowError(
                f"The row has an image and {listed(tuple(row))}. Say which column is the answer to learn, and which "
                f"is the prompt if there is one, for example: {pasted(guess)}"
            )
        if PLACEHOLDER in str(row[answers[0]]):
            raise RowError(
                f"The row is a text with {PLACEHOLDER} in it, and images are trained only in conversations. "
                "Give it a prompt and an answer."
            )
        if "completion" not in self._mapped and plain_name(answers[0]) in NAMES["completion"]:
            self._refuse_unknown_prompt(row, answers[0])
        columns = {"completion": answers[0]}
        if system := next((name for name in names if plain_name(name) in NAMES["system"]), None):
            columns["system"] = system
        parts = ", ".join(part if part == name else f"{part}: {name}" for part, name in columns.items())
        unused = tuple(name for name in row if name not in columns.values())
        return RowFormat("prompt_completion", columns, unused, f"caption ({parts})")

    def _refuse_unknown_prompt(self, row: Mapping[str, Any], answer: str) -> None:
        """Unlike a caption, an answer implies a question, which any other column of text may hold."""
        if texts := possible_prompts({name: row[name] for name in among(self._keys.columns, row) if name != answer}):
            raise RowError(
                f"The row has an image and an answer, but {texts[0]!r} is not known as a prompt. If it is one: "
                f"{pasted({**self._keys.column_map, 'prompt': texts[0]})}\n"
                f"To train the answer to the image alone: {pasted({**self._keys.column_map, 'completion': answer})}"
            )

    def place(self, messages: list[Message], values: Sequence[Any], place: Place) -> None:
        """Put each image's mark into its message's text, and its `ImageFile` into that message's `images`.

        `values` are those of the row's columns.
        """
        own = [each for message in messages for each in message.get("images") or ()]
        if not (values or own):
            return
        if max(len(values), len(own)) > MAX_IMAGES:
            raise RowError(f"The row has more than {MAX_IMAGES} images, the most that is read. Split it.")
        shown = [message for message in messages if message["role"] != "assistant"]
        for message in shown:
            _give_slots(message)
        waiting = [self.finder.find(value, place.file) for value in values]
        placed = [self.finder.find(each, place.file) for each in own if each is not None]
        slots = sum(message["content"].count(SLOT) for message in shown)
        if not slots:
            first = next((message for message in shown if message["role"] == "user"), None)
            if first is None:
                raise RowError("The row has images, but no message of the user's to put them in.")
            first["content"], first["images"] = SLOT * len(waiting) + first["content"], [None] * len(waiting)
        elif slots == len(placed) and waiting == placed:  # the column repeats what the parts hold
            waiting = []
        elif slots != len(placed) + len(waiting):
            raise RowError(
                f"The row has {counted(len(placed) + len(waiting), 'image')}, but {counted(slots, 'place')} for one "
                f'({PLACEHOLDER} in its text, or a part of type "image"). Each image needs one place.'
            )
        from_parts, from_column = iter(placed), iter(waiting)
        for message in shown:
            if message.get("images"):
                images = [next(from_column if each is None else from_parts) for each in message["images"]]
                first_text, *texts = MARK.sub("", message["content"]).split(SLOT)
                marked = (image.mark + text for image, text in zip(images, texts, strict=True))
                message["content"], message["images"] = first_text + "".join(marked), images


def possible_prompts(row: Mapping[str, Any]) -> list[str]:
    """The columns of text that could hold a question, by a name that is not known as one."""
    known = {*_CAPTIONS, *NAMES["system"]}
    return [
        name
        for name, value in row.items()
        if isinstance(value, str) and value.strip() and not (plain_name(name) in known or _ID.search(plain_name(name)))
    ]


def _with_numbered(found: list[str], free: Mapping[str, str], row: Mapping[str, Any]) -> list[str]:
    """With `image_2` beside `image` or `image_1`, and in the order of their numbers, whatever the row's order is."""
    stems = {free[name].rstrip(digits) for name in found}
    numbered = [name for name in free if free[name].rstrip(digits) in stems and names_an_image(row[name])]
    numbers = {name: int(free[name].removeprefix(free[name].rstrip(digits)) or 0) for name in found + numbered}
    return sorted(numbers, key=numbers.__getitem__)


def _give_slots(message: Message) -> None:
    """Leave a SLOT in the text for each of the message's `images`, of which None stands for one from the column."""
    images, text = message.get("images") or [], message["content"]
    if images and SLOT not in text:  # they have a field of their own, or were placed before
        text = MARK.sub(SLOT, text)
    if images and SLOT not in text:
        text = text.replace(PLACEHOLDER, SLOT) if PLACEHOLDER in text else SLOT * len(images) + text
    if text.count(SLOT) != len(images):
        raise RowError(
            f"A message has {counted(len(images), 'image')}, but {counted(text.count(SLOT), 'place')} for one."
        )
    if places := _PLACES.findall(text):
        given = iter(images)
        message["images"] = [next(given) if found == SLOT else None for found in places]
        message["content"] = text.replace(PLACEHOLDER, SLOT)


def _is_document(row: Mapping[str, Any]) -> bool:
    names = set(map(plain_name, row))
    return names.isdisjoint(_PROMPTS) and not names.isdisjoint(NAMES["text"])


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.get("type") == "image" or any(map(_has_placeholder, value.values()))
    if isinstance(value, list):
        return any(map(_has_placeholder, value))
    return isinstance(value, str) and PLACEHOLDER in value


def images_in(messages: Sequence[Message]) -> list[ImageFile]:
    return [image for message in messages for image in message.get("images") or ()]


def images_of(example: Any) -> list[ImageFile]:
    """Of what any reader gives. A pair's sides have the same."""
    return images_in((example.sides[0] if hasattr(example, "sides") else example).messages)


def refuse_images(messages: Sequence[Message]) -> None:
    """For a model without a tower."""
    for number, message in enumerate(messages, 1):
        if message.get("images"):
            raise RowError(f"Message {number} has an image, but {NO_TOWER}.")
