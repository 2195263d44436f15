"""Rows that Arrow holds: Parquet files, and the tables of the `datasets` library."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from tuner.data.notes import RowError
from tuner.data.readers import limits
from tuner.data.readers.file_errors import UnreadableFile
from tuner.data.readers.text import Rows

ClassNames = Mapping[str, list[str]]  # by column
_BATCH_ROWS = 256
_BATCH_BYTES = 256 << 20


class ClassLabel(int):
    """A class's number, as the user's transform gets it from `datasets`. Its name is what is trained."""

    name: str


def class_names(features: Mapping[str, Any] | None) -> ClassNames:
    """The columns that hold a class, or a list of classes. `features` is as `datasets.Features.to_dict` gives it."""
    found = {}
    for column, feature in (features or {}).items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column] = feature["names"]
    return found


def with_class_names(row: Any, classes: ClassNames) -> Any:
    if not classes or not isinstance(row, dict):
        return row
    return row | {column: _named(row[column], names) for column, names in classes.items() if column in row}


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    if isinstance(value, str) and value not in names and value.removeprefix("-").isdecimal():  # a table's cell
        value = int(value)
    if not isinstance(value, int):
        return value
    label = ClassLabel(value)
    label.name = str(names[value]) if 0 <= value < len(names) else ""  # -1 marks a row without an answer
    return label


def read_dataset(table: Any) -> Rows:
    """The rows of a `datasets.Dataset` or `IterableDataset`, as plain Python whatever format it was left in."""
    features = getattr(table, "features", None)
    shown = getattr(table, "format", {})
    if shown.get("type") not in (None, "custom"):
        table = table.with_format(None)
    if shown.get("type") != "custom" and _image_features(features):
        # `datasets` would fetch an image whose path is a URL. This changes a copy.
        table = table.with_format(None)
        for feature in _image_features(table.info.features):
            feature.decode = False
    return _read_rows(table, class_names(features.to_dict() if features else None))


def _image_features(feature: Any) -> list[Any]:
    """At any depth."""
    if getattr(feature, "_type", None) == "Image":
        return [feature]
    inner = feature.values() if isinstance(feature, dict) else [feature.feature] if hasattr(feature, "feature") else []
    return [found for each in inner for found in _image_features(each)]


def read_parquet(raw: IO[bytes]) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer, a whole row group is read at once, and one with images may have gigabytes.
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        yield from _read_rows(_parquet_rows(file), _stored_class_names(file.schema_arrow.metadata or {}))
    except pyarrow.ArrowException as error:
        raise UnreadableFile(f"It cannot be read as Parquet: {error}") from None


def _stored_class_names(metadata: Mapping[bytes, bytes]) -> ClassNames:
    try:
        return class_names(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):  # another program wrote the file
        return {}


def _parquet_rows(file: Any) -> Iterator[dict[str, Any]]:
    """The sizes in the file's footer are checked first, since a row can be measured only once it is in memory."""
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        columns = [group.column(number) for number in range(group.num_columns)]
        packed = sum(column.total_compressed_size for column in columns)
        # A run of equal values takes next to no room in the file, but 8 bytes each in Python.
        unpacked = sum(max(column.total_uncompressed_size, 8 * column.num_values) for column in columns)
        limits.check_compression(packed, unpacked, "If that is right, save it as JSONL.")
        if unpacked > 4 * limits.MAX_CHARACTERS * max(1, group.num_rows):  # a character has up to 4 bytes
            raise UnreadableFile(str(limits.too_long()))
        # A value is stored once for all the rows that repeat it, so any row may be as large as its whole group.
        batch_rows = min(_BATCH_ROWS, max(16, _BATCH_BYTES // max(1, unpacked)))
        for batch in file.iter_batches(batch_size=batch_rows, row_groups=[index]):
            if batch.nbytes < limits.MAX_CHARACTERS:
                yield from batch.to_pylist()
            else:
                for number in range(len(batch)):
                    yield from batch.slice(number, 1).to_pylist()


def _read_rows(rows: Iterable[dict[str, Any]], classes: ClassNames) -> Rows:
    """Arrow gives each nested object the fields of all the others, as nulls; those are taken out again."""
    for number, row in enumerate(rows, 1):
        try:
            limits.check_size(row)
        except RowError as error:
            yield number, error
        else:
            yield number, with_class_names({name: _without_nulls(value) for name, value in row.items()}, classes)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
