"""A section's rows, from files, the hub or the user's Python, and a hash of their content that no path enters."""

import json
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from tuner.config.components import resolve
from tuner.config.data_checks import shown_key
from tuner.config.schema import Config
from tuner.config.schema.data import RowKind, RowsConfig
from tuner.config.urls import is_url
from tuner.core import atomic_files
from tuner.core.terminal import printable
from tuner.data.notes import FileName, Notes, Place, RowError, describe_places, excerpt, in_section
from tuner.data.readers import file_discovery, limits
from tuner.data.readers.arrow_rows import ClassNames, class_names, read_dataset, with_class_names
from tuner.data.readers.columns import Columns
from tuner.data.readers.data_file import DataFile
from tuner.data.readers.file_errors import UnreadableFile
from tuner.data.readers.garbled_text import GarbledTextCheck
from tuner.data.readers.hashed_files import HashedFiles
from tuner.data.readers.hub_files import HubFiles, download_files
from tuner.data.readers.remote_files import fetch_files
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
    row_kind: RowKind = "single"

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
    # By file, for those that are not UTF-8. Reading fills both.
    encodings: dict[int, str] = field(default_factory=dict)
    encoding_notices: dict[int, str] = field(default_factory=dict)


class _SplitFiles(NamedTuple):
    """The files of one split, of which `split` may take a slice."""

    files: list[tuple[str, Path, str | None]]  # the name to show, the path, and the kind
    split: str


def open_rows(section: Section) -> RowSource:
    keys = section.keys
    path = keys.path or ""
    if keys._component_ is not None:
        source = _from_component(section)
    elif any(all(os.path.isfile(Path(path, name).expanduser()) for name in names) for names in _SAVED):  # noqa: PTH113
        source = _from_saved(section)
    elif file_discovery.is_hub_id(path):
        source = _from_hub(section)
    else:
        source = _from_path(section)
    if keys.transform or not source.hashes:
        source = _spooled(source, section)
    if keys.allow_garbled_text:  # such rows must not reach, through the cache, a config that does not allow them
        return replace(source, content=[*source.content, "allow_garbled_text"])
    return replace(source, read=lambda notes: _checked_for_garbled_text(source, notes, section.key))


def _from_path(section: Section) -> RowSource:
    keys, described = section.keys, section.describe("path")
    section.refuse_set(("revision",), f"{section.key}.path is not a hub data set")
    path = keys.path or ""
    if not (is_url(path) or os.path.isdir(Path(path).expanduser())):  # noqa: PTH112
        section.refuse_set(("name",), f"{section.key}.path is neither a folder nor a hub data set")
    if "+" in (keys.split or ""):
        raise UserError(f"{section.describe('split')}, but only hub splits can be added. List a section for each.")
    split = file_discovery.split_name(keys.split)
    wanted = file_discovery.Wanted(keys.name, split, _default_split(section), described, section.key)
    with _reading_files(section):
        if is_url(path):
            found = fetch_files(path, wanted)
        else:
            found = [(str(file), file) for file in file_discovery.find_files(path, wanted)]
    files = [(name, file, file_discovery.kind_of(file)) for name, file in found]
    return _from_files(section, [_SplitFiles(files, keys.split or "")], {})


@contextmanager
def _reading_files(section: Section) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename} cannot be read: {error.strerror}"
        raise UserError(printable(f"{section.describe('path')}, but {cause}.")) from None


def _from_files(section: Section, splits: list[_SplitFiles], classes: ClassNames) -> RowSource:
    keys = section.keys
    recognises = Columns(keys).recognises
    files = [DataFile(path, kind, keys, recognises) for each in splits for _, path, kind in each.files]
    names = [FileName(name) for each in splits for name, _, _ in each.files]
    with _reading_files(section):
        hashed = HashedFiles(file.path for file in files)
        size = max(1, sum(file.path.stat().st_size for file in files))
    kinds = [file.kind for file in files]
    if "workbook" not in kinds:
        section.refuse_set(("sheet",), "no file is an Excel workbook")
    if {"json", "parquet", "workbook"}.issuperset(kinds):
        section.refuse_set(("delimiter", "quoting"), "no file is a CSV or TSV table")
    if not {"text", None}.intersection(kinds):
        section.refuse_set(("text_unit",), "no file is plain text")
    if {"parquet", "workbook"}.issuperset(kinds):
        section.refuse_set(("encoding",), "Parquet files and workbooks are always Unicode")

    def read_files(indices: range, notes: Notes) -> Records:
        for index in indices:
            file, name = files[index], names[index].name
            try:
                for line, row in file.rows(lambda kind, line: notes.add(kind, Place(index, line))):  # noqa: B023
                    if file.unit != names[index].unit:
                        names[index] = FileName(name, file.unit)
                    if file.encoding and file.encoding_notice:
                        source.encodings[index] = file.encoding
                        source.encoding_notices[index] = file.encoding_notice
                    yield Place(index, line), with_class_names(row, classes) if classes else row
            except UnreadableFile as error:
                where = f"{name}, {file.unit} {error.line}" if error.line else name
                raise UserError(in_section(f"{where}: {error}", section.key)) from None

    def read(notes: Notes) -> Records:
        indices = range(0)
        for each in splits:
            indices = range(indices.stop, indices.stop + len(each.files))
            if "[" in each.split:
                wanted = file_discovery.split_rows(each.split, sum(1 for _ in read_files(indices, Notes())))
                yield from (record for number, record in enumerate(read_files(indices, notes)) if number in wanted)
            else:
                yield from read_files(indices, notes)
        hashed.check_unchanged()

    # A row is known by its file's hash and its number, which two sheets of one workbook would share.
    hashes = [
        xxhash.xxh3_128_hexdigest(f"{digest} {keys.sheet.casefold()}".encode())
        if keys.sheet and kind == "workbook"
        else digest
        for digest, kind in zip(hashed.hashes, kinds, strict=True)
    ]
    content = [hashes, kinds, "+".join(each.split.partition("[")[2] for each in splits)]
    if classes or keys.quoting is not None:
        content += [classes, keys.quoting]
    source = RowSource(names, hashes, content, read, lambda: sum(file.bytes_read() for file in files) / size)
    return source


def _default_split(section: Section) -> str:
    return _DEFAULT_SPLITS.get(section.dotted, "train")


def _named_split(section: Section) -> str:
    split = section.keys.split or _default_split(section)
    return f"train{split}" if split.startswith("[") else split


@contextmanager
def _loading(section: Section, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library passes on those of the network, the hub client and Arrow
        raise UserError(
            printable(
                f"{section.describe('path')}, which is {what} that did not load: {str(error).strip()[:400]}\n"
                f"Check the name, {section.key}.name and {section.key}.split. A gated set needs `hf auth login`."
            )
        ) from None


def _from_saved(section: Section) -> RowSource:
    """A folder that `save_to_disk` wrote."""
    import datasets

    section.refuse_set(("name", "revision"), f"{section.key}.path is not a hub data set")
    split = _named_split(section)
    with _loading(section, "a saved data set"):
        table = datasets.load_from_disk(str(Path(section.keys.path or "").expanduser()))
        if isinstance(table, Mapping):
            if file_discovery.split_name(split) not in table:
                raise ValueError(f"Its splits are {', '.join(table)}, not {split}")
            table = table[file_discovery.split_name(split)]
        table = table.select(file_discovery.split_rows(split, len(table)))
    return _from_table(section, table, split)


def _from_hub(section: Section) -> RowSource:
    import datasets

    keys, split = section.keys, _named_split(section)
    repository = keys.path or ""
    with _loading(section, "no local file or folder, and a hub data set"):
        if downloaded := download_files(repository, keys.name, keys.revision):
            splits = [_hub_split(repository, downloaded, each) for each in split.split("+")]
        else:
            table = datasets.load_dataset(repository, keys.name, split=split, revision=keys.revision)
    return _from_files(section, splits, downloaded.classes) if downloaded else _from_table(section, table, split)


def _hub_split(repository: str, downloaded: HubFiles, split: str) -> _SplitFiles:
    name = file_discovery.split_name(split) or "train"
    if name != "all" and name not in downloaded.splits:
        raise ValueError(f"Unknown split {name}. Its splits are {', '.join(downloaded.splits)}.")
    files = [file for each, listed in downloaded.splits.items() if name in (each, "all") for file in listed]
    return _SplitFiles([(f"{repository}/{shown}", Path(path), downloaded.kind) for shown, path in files], split)


def _from_table(section: Section, table: Any, split: str) -> RowSource:
    section.refuse_set(
        ("encoding", "delimiter", "quoting", "sheet", "text_unit"), "the datasets library reads these rows"
    )
    hashed = HashedFiles(Path(file["filename"]) for file in table.cache_files)
    done = 0

    def read(_: Notes) -> Records:
        nonlocal done
        for done, row in read_dataset(table):
            yield Place(0, done), row
        hashed.check_unchanged()

    digest = xxhash.xxh3_128_hexdigest(json.dumps([hashed.hashes, split]).encode())
    name = FileName(f"{section.keys.path} ({split})", "row")
    content: list[Any] = [digest]
    if classes := class_names(table.features.to_dict()):  # a saved folder keeps them beside the files that were hashed
        content.append(classes)
    # A table that is only in memory has no hash until its rows are read.
    return RowSource([name], [digest] if hashed.hashes else [], content, read, lambda: done / max(1, len(table)))


def _from_component(section: Section) -> RowSource:
    keys, described = section.keys, section.describe("_component_")
    section.refuse_set(("delimiter", "quoting", "sheet", "text_unit"), f"{section.key}._component_ reads the rows")
    function = resolve(keys._component_ or "", described)
    given = {name: getattr(keys, name) for name in ("path", "split", "name", "revision", "encoding")}
    arguments = {name: value for name, value in given.items() if value is not None} | keys.arguments

    def read(_: Notes) -> Records:
        try:
            rows = function(**arguments)
            if isinstance(rows, str | Mapping) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
                raise UserError(f"{described}, which returned {excerpt(rows)}. Return a list of rows, or yield them.")
            arrow = type(rows).__module__.startswith("datasets.")
            for number, row in read_dataset(rows) if arrow else enumerate(rows, 1):
                yield Place(0, number), row
        except UserError:
            raise
        except Exception as error:
            raise UserError(printable(f"{described}, which {_failure(error)}")) from None

    return RowSource([FileName(keys._component_ or "", "row")], [], [], read, lambda: 0)


def _spooled(source: RowSource, section: Section) -> RowSource:
    """Run the user's Python now, and key the cache by the rows that it gives: its code could depend on anything."""
    transform = resolve(section.keys.transform, section.describe("transform")) if section.keys.transform else None
    digest, noticed, count = xxhash.xxh3_128(), Notes(), 0
    with _filling_temporary_file() as spool:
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
    return replace(source, hashes=hashes, content=content, read=read, share_read=share_read)


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:  # it found no folder that takes a file
        return os.environ.get("TMPDIR") or "the temporary folder"


@contextmanager
def _filling_temporary_file() -> Iterator[IO[bytes]]:
    """The file stays open for reading, unless filling it fails."""
    with atomic_files.writing(Path(_temporary_folder()), UserError):
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            yield file
            file.flush()
        except BaseException:
            with suppress(OSError):  # closing tries once more to write what is buffered
                file.close()
            raise


def _checked_for_garbled_text(source: RowSource, notes: Notes, key: str) -> Records:
    """The source's rows. They come after the transform, which may be there to repair the text."""
    for file, records in groupby(source.read(notes), key=lambda record: record[0].file):
        check = GarbledTextCheck(source.encodings.get(file))
        for place, row in records:
            check.add(place.line, row)
            yield place, row
        if check.first and check.most_are_garbled:
            (line, text), extent = check.first, "as it is in most of the rows that are not plain ASCII"
        elif check.first_in_utf8:
            (line, text), extent = check.first_in_utf8, "since this row is UTF-8 and others are not"
        else:
            if check.first:
                notes.add("garbled", Place(file, check.first[0]), check.first[1])
            continue
        if file in source.encodings:
            fix = (
                f"The file was read as {source.encodings[file]}. Set KEY.encoding to its encoding. If it mixes UTF-8 "
                "with another, KEY.encoding=utf-8 names the rows to save again."
            )
        else:
            fix = "Export the rows again from their source, or repair them with ftfy.fix_text."
        message = (
            f"{describe_places([Place(file, line)], source.files)}: The text {text} is garbled, {extent}.\n"
            f"{fix} If the text is meant, set KEY.allow_garbled_text=true."
        )
        raise UserError(in_section(message, key))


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
