"""Which files a path means, and which of their rows a split means."""

import glob
import logging
import re
from pathlib import Path

from tuner.config.data_checks import SPLIT
from tuner.data.notes import printable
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


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_hub_id(path: str) -> bool:
    local = Path(path)
    return (
        bool(_HUB_ID.fullmatch(path))
        and not Path(local.parts[0]).exists()
        and suffix_of(local) not in {*KINDS, ".xlsx", ".xls"}
    )


def find_files(path: str, split: str | None, default_split: str, described: str, key: str) -> list[Path]:
    """The files of one named split, in a fixed order. `described` opens a refusal."""
    local = Path(path).expanduser()
    if local.is_dir():
        return _in_folder(local, split, default_split, described, key)
    if local.exists() and not local.is_file():
        raise UserError(f"{described}, which is a pipe or device, and rows are read twice. Save them to a file.")
    matches = [local] if local.exists() else map(Path, glob.glob(str(local), recursive=True))  # noqa: PTH207
    files = sorted(match for match in matches if match.is_file())
    if not files:
        beside = [str(other) for other in local.parent.iterdir()] if local.parent.is_dir() else []
        where = "" if local.is_absolute() else f" (looked from {Path.cwd()})"
        raise UserError(printable(f"{described}, but there is no such file{where}.{did_you_mean(str(local), beside)}"))
    if split in (None, "train"):
        return files
    return _of_split({file: _split_of(Path(file.name)) for file in files}, split or "", described, key)


def _in_folder(folder: Path, split: str | None, default_split: str, described: str, key: str) -> list[Path]:
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(map(_NOT_DATA.fullmatch, file.relative_to(folder).parts))
    ]
    readable = [file for file in files if suffix_of(file) in KINDS]
    if not readable:
        raise UserError(f"{described}, a folder with no data file. These are read, also as .gz: {', '.join(KINDS)}.")
    # Text beside tables of rows is most likely someone's notes.
    chosen = [file for file in readable if KINDS[suffix_of(file)] != "text"] or readable
    splits = {file: _split_of(file.relative_to(folder)) for file in chosen}
    if KINDS[suffix_of(chosen[0])] == "text":  # "test" in a document's title is no split
        splits = {file: _split_of(file.relative_to(folder), whole_names=True) for file in chosen}
    if any(splits.values()) or split not in (None, "train"):
        chosen = _of_split(splits, split or default_split, described, key)
    if left := sorted(set(files) - set(chosen)):
        names = ", ".join(str(file.relative_to(folder)) for file in left[:5])
        more = f" and {len(left) - 5:,} more" if len(left) > 5 else ""
        log.info("%s", printable(f"{key}: not reading {names}{more} in {folder}. A glob chooses files exactly."))
    return chosen


def _split_of(relative: Path, whole_names: bool = False) -> str | None:
    words = re.split(r"[/.]" if whole_names else r"[^a-z]+", relative.as_posix().lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def _of_split(splits: dict[Path, str | None], split: str, described: str, key: str) -> list[Path]:
    wanted = _SPLIT_WORDS.get(split, split)
    files = [file for file, name in splits.items() if name == wanted or (name is None and wanted == "train")]
    if not files:
        names = ", ".join(sorted({name or "train" for name in splits.values()}))
        raise UserError(f"{described}, which has no file named for the split {split}. Set {key}.split to {names}.")
    return files


def split_name(split: str | None) -> str | None:
    return (split or "").partition("[")[0] or None


def split_rows(split: str, total: int) -> range:
    """The rows of a slice such as `train[:95%]`, rounded as the `datasets` library does."""
    match = SPLIT.fullmatch(split)
    assert match is not None  # the config's checks refuse any other

    def bound(text: str | None) -> int | None:
        return None if text is None else round(int(text[:-1]) * total / 100) if text.endswith("%") else int(text)

    return range(total)[bound(match["start"]) : bound(match["stop"])]
