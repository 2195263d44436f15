"""Rows that a caller holds in memory, saved as files so that a resume and `tune eval` can read them."""

import datetime
import hashlib
import json
import math
import os
import sys
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from tuner.api.row_images import ImagePaths, SavedImages
from tuner.core import atomic_files
from tuner.errors import UserError
from tuner.run.output.run_folder import RunFolder

_PARQUET_BATCH = 1_000
_PARQUET_BATCH_WITH_IMAGES = 64


def rows_in(key: str, value: Any) -> tuple[Any, dict[str, Any]] | None:
    """The rows and the section's other keys; None where the value is an ordinary setting."""
    if _is_instance(value, "datasets", "DatasetDict"):
        raise UserError(f"{key} is a DatasetDict. Give one of its splits: {', '.join(map(str, value))}.")
    if isinstance(value, Mapping):
        if "rows" not in value or "_component_" in value:
            return None
        if "path" in value:
            raise UserError(f"{key} has both rows and path. Keep one.")
        return _checked(f"{key}.rows", value["rows"]), {name: each for name, each in value.items() if name != "rows"}
    if value is None or isinstance(value, str | os.PathLike):
        return None
    if isinstance(value, list | tuple) and value and all(map(_is_section, value)):
        return None
    return _checked(key, value), {}


class SavedRows:
    """A file is named by the hash of its content, so other rows never replace it, and the same rows find it again."""

    def __init__(self, output_dir: Path) -> None:
        self._folder = RunFolder(output_dir)
        self._new_files: list[Path] = []
        self._images = SavedImages(self._folder.rows)
        self._new_folders = [path for path in (self._folder.rows, output_dir, *output_dir.parents) if not path.exists()]

    def save(self, key: str, rows: Any, paths: ImagePaths | None = None) -> Path:
        paths = paths or ImagePaths()
        is_dataset = _is_instance(rows, "datasets", "Dataset")
        partial = self._folder.rows / f".{uuid.uuid4().hex}.partial"
        with atomic_files.writing(self._folder.root, UserError):
            self._folder.rows.mkdir(parents=True, exist_ok=True)
            try:
                if is_dataset:
                    _write_parquet(rows, partial, paths)
                else:
                    _write_jsonl(key, rows, partial, self._images, paths)
                with partial.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                    os.fsync(file.fileno())
                path = self._folder.rows / f"{key}-{digest[:16]}.{'parquet' if is_dataset else 'jsonl'}"
                if not path.exists():
                    self._new_files.append(partial.replace(path))
            finally:
                partial.unlink(missing_ok=True)
        return path

    def remove_unused(self) -> None:
        """Undo `save`, unless the run has started with those rows."""
        with suppress(OSError):
            config = self._folder.config.read_bytes() if self._folder.config.is_file() else b""
            unused = [path for path in self._new_files if path.name.encode() not in config]
            for path in unused:
                path.unlink()
            if self._images.new_files and not any(self._folder.rows.glob("*.jsonl")):  # no rows are left to name them
                for path in self._images.new_files:
                    path.unlink()
                self._images.folder.rmdir()
            for folder in self._new_folders:
                folder.rmdir()


def _is_instance(value: Any, library: str, name: str) -> bool:
    """Without importing the library, which the caller has done if the value comes from it."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _is_section(item: Any) -> bool:
    return isinstance(item, Mapping) and ("path" in item or "_component_" in item)


def _checked(key: str, rows: Any) -> Any:
    if _is_instance(rows, "pandas", "DataFrame"):
        if not rows.columns.is_unique:
            raise UserError(f"{key} has two columns named {rows.columns[rows.columns.duplicated()][0]}. Rename one.")
        # pandas has several marks for an empty cell.
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if not (isinstance(rows, list | tuple) or _is_instance(rows, "datasets", "Dataset")):
        raise UserError(
            f"{key} is a {type(rows).__name__}, but must be a list of rows, a datasets.Dataset or a pandas DataFrame."
        )
    if not len(rows):
        raise UserError(f"{key} has no rows.")
    return rows


def _write_jsonl(key: str, rows: Iterable[Any], path: Path, images: SavedImages, paths: ImagePaths) -> None:
    def as_json(value: Any) -> Any:
        return images.reference(value, is_absolute=paths.has_image_dir) or _as_json(value)

    # A lone surrogate is written as JSON's own escape, and the reader judges it as in any file.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for index, row in enumerate(rows):
            try:
                if isinstance(row, Mapping):
                    row = {name: paths.anchored(str(name), _without_nan(cell)) for name, cell in row.items()}
                else:
                    row = paths.anchored("messages", row)
                print(json.dumps(row, ensure_ascii=False, default=as_json), file=file)
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(
                    f"{key}[{index}] cannot be saved: {error}.\nA row may hold text, numbers, images, lists and dicts."
                ) from None


def _without_nan(cell: Any) -> Any:
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and value.tzinfo is None:
        return str(value.date())  # pandas holds a date as its midnight
    if isinstance(value, datetime.date | datetime.time | Decimal | Path | uuid.UUID):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _write_parquet(dataset: Any, path: Path, paths: ImagePaths) -> None:
    """Parquet keeps the columns' features, such as the names of a ClassLabel."""
    import pyarrow
    from pyarrow import parquet

    if dataset.format["type"] == "custom":
        raise UserError("The Dataset has a transform, which only applies as rows are read. Use its map() instead.")
    schema = dataset.features.arrow_schema
    with_images = [index for index, field in enumerate(schema) if paths.may_be_in(field.name, str(field.type))]
    batch_rows = _PARQUET_BATCH_WITH_IMAGES if "bytes: binary" in str(schema) else _PARQUET_BATCH
    with parquet.ParquetWriter(path, schema) as writer:
        for table in dataset.with_format("arrow").iter(batch_rows):
            table = table.combine_chunks().cast(schema)
            for index in with_images:
                field, cells = schema.field(index), table.column(index).to_pylist()
                column = "image" if "bytes: binary" in str(field.type) else field.name
                if (changed := [paths.anchored(column, cell) for cell in cells]) != cells:
                    table = table.set_column(index, field, pyarrow.array(changed, field.type))
            writer.write_table(table)
