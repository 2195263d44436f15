"""Columns that are not read, but without which a row would teach the wrong thing."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tuner.config.schema.data import COLUMN_ALIASES, RowsConfig
from tuner.core.image_formats import has_image_suffix
from tuner.data.notes import RowError, excerpt
from tuner.data.readers.arrow_rows import ClassLabel
from tuner.data.readers.columns import RowFormat, among, as_yaml, plain_name
from tuner.data.readers.image_parts import NO_TOWER
from tuner.data.readers.values import MEDIA_KEYS, as_text, is_missing

_VERDICTS = {"label", "ktotag", "desirable", "isdesirable", "correct", "iscorrect"}  # as KTO's rows have


def refuse_media(row: Mapping[str, Any], shape: RowFormat, keys: RowsConfig, has_tower: bool) -> None:
    columns = _named(shape.unused, media=True)
    image_files = [column for column in shape.unused if _names_an_image(row[column])]
    if image_files and any("<image>" in str(row[column]) for column in shape.columns.values()):
        columns = [*columns, *image_files]
    for column in among(keys.columns, columns):
        value = row[column]
        if is_missing(value) or (isinstance(value, str | list) and value in ("", "[]", [])):
            continue
        if shape.family == "text" and "<image>" not in as_text(row[shape.columns["text"]]):
            continue  # a document stands without the picture that it came with
        is_image = column in image_files or plain_name(column).startswith("image")
        cause = f"but {NO_TOWER}" if is_image and not has_tower else "which is not read, so the model would not see it"
        raise RowError(f"The row has {column!r}, {cause}.\nIf the text stands without it, leave it out: {_only(shape)}")


def refuse_bad_answer(row: Mapping[str, Any], shape: RowFormat, keys: RowsConfig) -> None:
    if shape.family == "text":
        return
    for column in among(keys.columns, _named(shape.unused, media=False)):
        value = row[column]
        if isinstance(value, ClassLabel):
            continue
        verdict = str(value).strip().lower()
        # Where the user chose the answer's column, a 0 beside it is the number of that class.
        if verdict == "false" or (verdict in ("0", "0.0") and not maps_the_answer(keys)):
            raise RowError(
                f"The column {column!r} is {excerpt(value)}, which marks the answer as a bad one, and supervised "
                "training would teach it. Remove such rows, or leave them out with KEY.transform. To learn from good "
                "and bad answers, set dpo.loss=kto.\n"
                f"If the column means something else, leave it out: {_only(shape)}"
            )


def _names_an_image(value: Any) -> bool:
    name = value[0] if isinstance(value, list) and value else value
    return isinstance(name, str) and has_image_suffix(name)


@lru_cache(1000)
def _named(columns: tuple[str, ...], media: bool) -> list[str]:
    return [column for column in columns if plain_name(column) in (MEDIA_KEYS if media else _VERDICTS)]


def maps_the_answer(keys: RowsConfig) -> bool:
    return any(COLUMN_ALIASES.get(part, part) == "completion" for part in keys.column_map)


def _only(shape: RowFormat) -> str:
    return f"KEY.columns='[{', '.join(map(as_yaml, shape.columns.values()))}]'"
