"""Which files a path means, and which of their rows a split means."""

import glob
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tuner.config.data_checks import SPLIT
from tuner.core.image_formats import has_image_suffix
from tuner.core.terminal import printable
from tuner.errors import UserError, did_you_mean

log = logging.getLogger("tuner")

KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".tab": "table",
    ".parquet": "parquet",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "eval": "validation",
    "test": "test",
}
_NOT_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?)(\..*)?|[.~].*|__macosx", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Rows that cannot be read. In a folder they are refused, since leaving them out would lose them.
_UNREADABLE = {".xls", ".xz", ".bz2"}
_COMPRESSED = re.compile(r"\.(gz|zstd?)$")
_SHARD = re.compile(r"(?:[-_. ]?(?:part|shard)?[-_. ]?\d+)(?:[-_]of[-_]\d+)?(?:-[0-9a-f]{8,})?$")
_HUB_SHARD = re.compile(r"-0\d+(?:-of-\d+)?(?:-[0-9a-f]{8,})?$")  # as in train_sft-00000-of-00003


class Wanted(NamedTuple):
    """What a section asks of its path."""

    subset: str | None
    split: str | None
    default_split: str
    described: str  # opens a refusal
    key: str
    shown_folder: str | None = None  # for a folder that stands in for one at a URL


def kind_of(path: Path) -> str | None:
    return KINDS.get(suffix_of(path))


def suffix_of(path: Path) -> str:
    return Path(_COMPRESSED.sub("", path.name.lower())).suffix


def is_hub_id(path: str) -> bool:
    local = Path(path)
    return (
        bool(_HUB_ID.fullmatch(path)) and not Path(local.parts[0]).exists() and suffix_of(local) not in {*KINDS, ".xls"}
    )


def find_files(path: str, wanted: Wanted) -> list[Path]:
    """The files of one split, in a fixed order."""
    described = wanted.described
    local = Path(path).expanduser()
    if local.is_dir():
        return _in_folder(local, wanted)
    if local.exists() and not local.is_file():
        raise UserError(f"{described}, which is a pipe or device, and rows are read twice. Save them to a file.")
    matches = [local] if local.exists() else map(Path, glob.glob(str(local), recursive=True))  # noqa: PTH207
    files = sorted(match for match in matches if match.is_file() and not match.name.startswith("~$"))  # Excel's locks
    if not files:
        beside = [str(other) for other in local.parent.iterdir()] if local.parent.is_dir() else []
        where = "" if local.is_absolute() else f" (looked from {Path.cwd()})"
        raise UserError(printable(f"{described}, but there is no such file{where}.{did_you_mean(str(local), beside)}"))
    if wanted.split in (None, "train"):
        return files
    return _of_split({file: Path(file.name) for file in files}, wanted)


def _in_folder(folder: Path, wanted: Wanted) -> list[Path]:
    described, key = wanted.described, wanted.key
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(map(_NOT_DATA.fullmatch, file.relative_to(folder).parts))
    ]
    readable = [file for file in files if kind_of(file)]
    if not readable and any(has_image_suffix(file.name) for file in files):
        raise UserError(
            f"{described}, a folder with images but no rows about them. Add a metadata.csv or metadata.jsonl with "
            "each image's file_name, and its caption or a question and an answer."
        )
    if not readable:
        raise UserError(
            f"{described}, a folder with no data file. These are read, also as .gz or .zst: {', '.join(KINDS)}."
        )
    # Text beside tables of rows is most likely someone's notes.
    chosen = [file for file in readable if kind_of(file) != "text"] or readable
    chosen += [
        file for file in files if suffix_of(file) in _UNREADABLE or (_may_be_converted(file) and not kind_of(file))
    ]
    converted = {(file.parent, _stem(file)) for file in chosen if not _may_be_converted(file)}
    chosen = [file for file in chosen if not (_may_be_converted(file) and (file.parent, _stem(file)) in converted)]
    relative = {file: file.relative_to(folder) for file in sorted(chosen)}
    if wanted.subset is not None:
        relative = _of_subset(relative, wanted)
    chosen = _of_split(relative, wanted)
    subsets = {_subset_of(relative[file]) for file in _with_a_split(chosen, relative)}
    if len(subsets) > 1:
        raise UserError(
            printable(
                f"{described}, which has several subsets. Set {key}.name to one of {_listed(subsets - {'.'})}. "
                "To mix them, list a section for each, or give a glob."
            )
        )
    if left := sorted(file for file in set(files) - set(chosen) if not has_image_suffix(file.name)):
        names = ", ".join(str(file.relative_to(folder)) for file in left[:5])
        more = f" and {len(left) - 5:,} more" if len(left) > 5 else ""
        shown = wanted.shown_folder or folder
        log.info("%s", printable(f"{key}: not reading {names}{more} in {shown}. A glob chooses files exactly."))
    return chosen


def _may_be_converted(file: Path) -> bool:
    """Beside may.xlsx or may.csv.zst, a may.csv holds the same rows."""
    return kind_of(file) == "workbook" or file.suffix.lower() in (*_UNREADABLE, ".zst", ".zstd")


def _of_subset(relative: dict[Path, Path], wanted: Wanted) -> dict[Path, Path]:
    subset = f"/{(wanted.subset or '').strip('/')}/"
    if found := {file: path for file, path in relative.items() if subset in f"/{path.parent.as_posix()}/"}:
        return found
    subsets = {_subset_of(path) for path in relative.values()} - {"."}
    fix = f"Set {wanted.key}.name to one of {_listed(subsets)}." if subsets else f"Remove {wanted.key}.name."
    raise UserError(printable(f"{wanted.described}, which has no folder for the subset {wanted.subset}. {fix}"))


def _subset_of(relative: Path) -> str:
    """The folder that holds a file's split: `main` for main/train.csv, and for main/train/0.csv."""
    folders = relative.parent.parts
    end = next((index for index, name in enumerate(folders) if name.lower() in _SPLIT_WORDS), len(folders))
    return Path(*folders[:end]).as_posix()


def _with_a_split(files: list[Path], relative: dict[Path, Path]) -> list[Path]:
    splits = _splits_of(relative)
    return [file for file in files if splits[file]]


def _stem(path: Path) -> str:
    name = _COMPRESSED.sub("", path.name.lower())
    while (suffix := Path(name).suffix) in KINDS or suffix in _UNREADABLE:
        name = name.removesuffix(suffix)
    return name


def _words(stem: str) -> list[str]:
    """A name's words and what is between them, without its shard numbers."""
    return re.split(r"([^a-z]+)", _SHARD.sub("", stem))


def _splits_of(relative: dict[Path, Path]) -> dict[Path, str | None]:
    """Each file's split; None where its name gives none. A word such as `test` within a longer name is not enough."""
    stems = {file: _stem(path) for file, path in relative.items()}
    hub_names = {file: stem[: shard.start()] for file, stem in stems.items() if (shard := _HUB_SHARD.search(stem))}
    has_hub_layout = any(_words(name)[0] in ("train", "training") for name in hub_names.values())

    # tickets_train and tickets_test differ only in a split's name, so that word names their splits.
    patterns: dict[Path, list[tuple[str, str]]] = {}
    splits_of_pattern: dict[str, set[str]] = {}
    for file, stem in stems.items():
        words = _words(stem)
        for index, word in enumerate(words):
            if word in _SPLIT_WORDS:
                pattern = "".join([*words[:index], "/", *words[index + 1 :]])
                patterns.setdefault(file, []).append((pattern, _SPLIT_WORDS[word]))
                splits_of_pattern.setdefault(pattern, set()).add(_SPLIT_WORDS[word])

    def split_of(file: Path) -> str | None:
        for name in (_SHARD.sub("", stems[file]), *reversed(relative[file].parent.parts)):
            if name.lower() in _SPLIT_WORDS:
                return _SPLIT_WORDS[name.lower()]
        if has_hub_layout and file in hub_names:
            return hub_names[file]
        return next((split for pattern, split in patterns.get(file, ()) if len(splits_of_pattern[pattern]) > 1), None)

    return {file: split_of(file) for file in relative}


def _of_split(relative: dict[Path, Path], wanted: Wanted) -> list[Path]:
    splits = _splits_of(relative)
    if not any(splits.values()) and wanted.split in (None, "train"):
        return list(relative)
    asked = (wanted.split or wanted.default_split).lower()
    split = _SPLIT_WORDS.get(asked, asked)
    files = [file for file, name in splits.items() if name == split]
    if not files:  # `train` finds a lone train_sft
        variants = {name for name in splits.values() if name and _SPLIT_WORDS.get(_words(name)[0]) == split}
        if len(variants) > 1:
            choice = f"Set {wanted.key}.split to one of {_listed(variants)}."
            raise UserError(printable(f"{wanted.described}, which has several splits for {split}. {choice}"))
        files = [file for file, name in splits.items() if name in variants]
    if not files:  # any file can be asked for by its own name
        files = [file for file, path in relative.items() if asked in (_stem(path), _SHARD.sub("", _stem(path)))]
    if split == "train":
        unnamed = [file for file, name in splits.items() if name is None]
        if files:
            _refuse_likely_held_out(unnamed, files[0], wanted)
        files = sorted({*files, *unnamed})
    if not files:
        names = _listed({name or "train" for name in splits.values()})
        problem = f"which has no file named for the split {asked}. Set {wanted.key}.split to {names}."
        raise UserError(printable(f"{wanted.described}, {problem}"))
    return files


def _refuse_likely_held_out(unnamed: list[Path], training: Path, wanted: Wanted) -> None:
    """Beside train.jsonl, test_hard.jsonl can be neither trained nor left out on a guess."""
    for file in unnamed:
        if any(_SPLIT_WORDS.get(word, "train") != "train" for word in _words(_stem(file))):
            raise UserError(
                printable(
                    f"{wanted.described}, which has {file.name} beside {training.name}. Is it held out, or more rows "
                    f"to train on? Set {wanted.key}.path to the training file, or to a glob of those to train on."
                )
            )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def split_name(split: str | None) -> str | None:
    return (split or "").partition("[")[0] or None


def split_rows(split: str, total: int) -> range:
    """The rows of a slice such as `train[:95%]`, rounded as the `datasets` library does."""
    match = SPLIT.fullmatch(split)
    assert match is not None  # the config's checks refuse any other

    def bound(text: str | None) -> int | None:
        return None if text is None else round(int(text[:-1]) * total / 100) if text.endswith("%") else int(text)

    return range(total)[bound(match["start"]) : bound(match["stop"])]
