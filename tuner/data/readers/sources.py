"""A section's rows, from files, the hub or the user's Python, and a hash of their content that no path enters."""

import json
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tuner.config.components import resolve
from tuner.config.data_checks import shown_key
from tuner.config.schema import Config
from tuner.config.schema.data import RowsConfig
from tuner.data.notes import FileName, Notes, Place, RowError, excerpt, in_section, printable
from tuner.data.readers import file_discovery, limits
from tuner.data.readers.columns import Columns
from tuner.data.readers.data_file import DataFile, UnreadableFile, from_arrow
from tuner.data.readers.roles import is_message
from tuner.errors import UserError

Records = Iterator[tuple[Place, Any]]  # a row, or the RowError in its place
_DEFAULT_SPLITS = {"dataset_val": "validation", "dataset_test": "test"}
_SAVED = (["state.json", "dataset_info.json"], ["dataset_dict.json"])  # what `save_to_disk` leaves in a folder


class Section(NamedTuple):
    """One data section of a config."""

    cfg: Config
    dotted: str  # such as dataset.0
    keys: RowsConfig

    @property
    def key(self) -> str:
        return shown_key(self.cfg, self.dotted)

    def describe(self, name: str) -> str:
        return printable(self.cfg.describe(f"{self.dotted}.{name}"))

    def refuse_set(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            if getattr(self.keys, name) != getattr(RowsConfig(), name):
                raise UserError(f"{self.describe(name)}, but {reason}. Remove it.")


@dataclass
class RowSource:
    files: list[FileName]  # reading settles their units
    hashes: list[str]  # of each file
    content: list[Any]  # all that decides the rows, for the cache's key
    read: Callable[[Notes], Records]
    share_read: Callable[[], float]
    encoding_notices: dict[int, str] = field(default_factory=dict)  # by file, filled while reading


def open_rows(section: Section) -> RowSource:
    keys = section.keys
    if keys._component_ is not None:
        return _spooled(_from_component(section), section)
    path = keys.path or ""
    saved = any(all(os.path.isfile(Path(path, name).expanduser()) for name in names) for names in _SAVED)  # noqa: PTH113
    source = _from_datasets(section, saved) if saved or file_discovery.is_hub_id(path) else _from_files(section)
    return _spooled(source, section) if keys.transform else source


def hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _from_files(section: Section) -> RowSource:
    keys, described = section.keys, section.describe("path")
    section.refuse_set(("name", "revision"), f"{section.key}.path is not a hub data set")
    if "+" in (keys.split or ""):
        raise UserError(f"{section.describe('split')}, but only hub splits can be added. List a section for each.")
    default_split = _DEFAULT_SPLITS.get(section.dotted, "train")
    try:
        paths = file_discovery.find_files(
            keys.path or "", file_discovery.split_name(keys.split), default_split, described, section.key
        )
        hashes = [hash_file(path) for path in paths]
    except OSError as error:
        raise UserError(printable(f"{described}, but {error.filename} cannot be read: {error.strerror}.")) from None
    kinds = [file_discovery.KINDS.get(file_discovery.suffix_of(path)) for path in paths]
    if {"json", "parquet"}.issuperset(kinds):
        section.refuse_set(("delimiter",), "no file is a CSV or TSV table")
    if not {"text", None}.intersection(kinds):
        section.refuse_set(("text_unit",), "no file is plain text")
    if set(kinds) == {"parquet"}:
        section.refuse_set(("encoding",), "Parquet files are always UTF-8")
    recognises = Columns(keys).recognises
    files = [DataFile(path, keys, recognises) for path in paths]
    names = [FileName(str(path)) for path in paths]
    size = max(1, sum(path.stat().st_size for path in paths))

    def read_all(notes: Notes) -> Records:
        for index, file in enumerate(files):
            try:
                for line, row in file.rows(lambda kind, line: notes.add(kind, Place(index, line))):  # noqa: B023
                    if file.unit != names[index].unit:
                        names[index] = FileName(str(file.path), file.unit)
                    if file.encoding_notice:
                        source.encoding_notices[index] = file.encoding_notice
                    yield Place(index, line), row
            except UnreadableFile as error:
                where = f"{file.path}, line {error.line}" if error.line else file.path
                raise UserError(in_section(f"{where}: {error}", section.key)) from None

    def read(notes: Notes) -> Records:
        if "[" not in (keys.split or ""):
            return read_all(notes)
        wanted = file_discovery.split_rows(keys.split or "", sum(1 for _ in read_all(Notes())))
        return (record for number, record in enumerate(read_all(notes)) if number in wanted)

    content = [hashes, kinds, (keys.split or "").partition("[")[2]]
    source = RowSource(names, hashes, content, read, lambda: sum(file.bytes_read() for file in files) / size)
    return source


def _from_datasets(section: Section, saved: bool) -> RowSource:
    """A hub data set, or a folder that `save_to_disk` wrote."""
    import datasets

    keys = section.keys
    section.refuse_set(("encoding", "delimiter", "text_unit"), "the datasets library reads these rows")
    split = keys.split or _DEFAULT_SPLITS.get(section.dotted, "train")
    split = f"train{split}" if split.startswith("[") else split
    if saved:
        section.refuse_set(("name", "revision"), f"{section.key}.path is not a hub data set")
    try:
        if saved:
            table = datasets.load_from_disk(str(Path(keys.path or "").expanduser()))
            if isinstance(table, Mapping):
                if file_discovery.split_name(split) not in table:
                    raise ValueError(f"Its splits are {', '.join(table)}, not {split}")
                table = table[file_discovery.split_name(split)]
            table = table.select(file_discovery.split_rows(split, len(table)))
        else:
            table = datasets.load_dataset(keys.path, keys.name, split=split, revision=keys.revision)
    except Exception as error:  # the library passes on those of the network, the hub client and Arrow
        what = "a saved data set" if saved else "no local file or folder, and a hub data set"
        raise UserError(
            printable(
                f"{section.describe('path')}, which is {what} that did not load: {str(error).strip()[:400]}\n"
                f"Check the name, {section.key}.name and {section.key}.split. A gated set needs `hf auth login`."
            )
        ) from None
    done = 0

    def read(_: Notes) -> Records:
        nonlocal done
        for done, row in from_arrow(table):
            yield Place(0, done), row

    stored = [hash_file(Path(file["filename"])) for file in table.cache_files]
    digest = xxhash.xxh3_128_hexdigest(json.dumps([stored, split]).encode())
    name = FileName(f"{keys.path} ({split})", "row")
    source = RowSource([name], [digest], [digest], read, lambda: done / max(1, len(table)))
    return source if stored or keys.transform else _spooled(source, section)


def _from_component(section: Section) -> RowSource:
    keys, described = section.keys, section.describe("_component_")
    section.refuse_set(("delimiter", "text_unit"), f"{section.key}._component_ reads the rows")
    function = resolve(keys._component_ or "", described)
    given = {name: getattr(keys, name) for name in ("path", "split", "name", "revision", "encoding")}
    arguments = {name: value for name, value in given.items() if value is not None} | keys.arguments

    def read(_: Notes) -> Records:
        try:
            rows = function(**arguments)
            if isinstance(rows, str | Mapping) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
                raise UserError(f"{described}, which returned {excerpt(rows)}. Return a list of rows, or yield them.")
            arrow = type(rows).__module__.startswith("datasets.")
            for number, row in from_arrow(rows) if arrow else enumerate(rows, 1):
                yield Place(0, number), row
        except UserError:
            raise
        except Exception as error:
            raise UserError(printable(f"{described}, which {_failure(error)}")) from None

    return RowSource([FileName(keys._component_ or "", "row")], [], [], read, lambda: 0)


def _spooled(source: RowSource, section: Section) -> RowSource:
    """Run the user's Python now, and key the cache by the rows that it gives: its code could depend on anything."""
    transform = resolve(section.keys.transform, section.describe("transform")) if section.keys.transform else None
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    digest, noticed, count = xxhash.xxh3_128(), Notes(), 0
    for place, original in source.read(noticed):
        rows = _transformed(original, transform) if transform and not isinstance(original, RowError) else [original]
        if not rows:
            noticed.add("filtered", place)
        for row in rows:
            try:
                limits.check_size(row)
                stored = pickle.dumps((place, dict(row) if isinstance(row, Mapping) else row))
            except (RowError, pickle.PicklingError, TypeError, AttributeError) as error:
                stored = pickle.dumps((place, RowError(str(error))))
            digest.update(stored)
            spool.write(stored)
            count += 1
    size = max(1, spool.tell())

    def read(notes: Notes) -> Records:
        notes.update(noticed)
        with spool:
            spool.seek(0)
            for _ in range(count):
                yield pickle.load(spool)

    def share_read() -> float:
        return 1 if spool.closed else spool.tell() / size

    content = [*source.content, digest.hexdigest()]
    hashes = source.hashes or [digest.hexdigest()]
    return RowSource(source.files, hashes, content, read, share_read, source.encoding_notices)


def _transformed(row: Any, transform: Callable[[Any], Any]) -> list[Any]:
    try:
        result = transform(row)
        result = list(result) if isinstance(result, Iterator) else result
    except Exception as error:
        return [RowError(f"KEY.transform {_failure(error)}")]
    if isinstance(result, list) and not any(map(is_message, result)):
        return result
    return [] if result is None else [result]


def _failure(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if frame.filename == __file__ else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"raised {type(error).__name__}: {error}{where}."
