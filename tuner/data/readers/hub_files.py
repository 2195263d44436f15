"""The CSV and JSON files of a hub data set. `datasets` would guess their columns' types, and read 02134 as 2134.0."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import xxhash

from tuner.data.readers.arrow_rows import ClassNames, class_names
from tuner.data.readers.file_discovery import KINDS, suffix_of

_KIND_OF_BUILDER = {"csv": "table", "json": "json"}
# With any of these, the data set's card says how to read files that do not explain themselves.
_READING_OPTIONS = ("field", "names", "column_names", "skiprows", "usecols", "quoting", "escapechar", "comment")


@dataclass
class HubFiles:
    kind: str  # a value of KINDS
    splits: dict[str, list[tuple[str, str]]]  # each file's name in the repository, and its path here
    classes: ClassNames


def download_files(repository: str, name: str | None, revision: str | None) -> HubFiles | None:
    """None for a data set that is stored in another way, which `datasets` reads as it is."""
    import datasets
    from huggingface_hub import cached_assets_path

    # The list of what was downloaded lets a later run start without the hub.
    digest = xxhash.xxh3_128_hexdigest(json.dumps([repository, name, revision]).encode())
    listing = cached_assets_path("tune", "datasets") / f"{digest}.json"
    try:
        builder = datasets.load_dataset_builder(repository, name, revision=revision)
    except OSError:
        if earlier := _downloaded_earlier(listing):
            return earlier
        raise
    if not builder.config.data_files:  # the hub was not reached, and the library offers its own cache
        return _downloaded_earlier(listing)
    kind = _KIND_OF_BUILDER.get(builder.name)
    if kind is None or any(getattr(builder.config, option, None) for option in _READING_OPTIONS):
        return None
    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(extract_on_the_fly=False))
    splits = {str(split): _download(manager, list(urls)) for split, urls in builder.config.data_files.items()}
    features = builder.info.features
    files = HubFiles(kind, splits, class_names(features.to_dict() if features else None))
    partial = listing.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(asdict(files)))
    partial.replace(listing)
    return files


def _download(manager: Any, urls: list[str]) -> list[tuple[str, str]]:
    files = []
    for url, path in zip(urls, manager.download(urls), strict=True):
        name = PurePosixPath(unquote(url)).name
        is_archive = suffix_of(Path(name)) not in KINDS
        paths = manager.iter_files(manager.extract(path)) if is_archive else [path]
        files += [(name, str(each)) for each in paths]
    return files


def _downloaded_earlier(listing: Path) -> HubFiles | None:
    try:
        files = HubFiles(**json.loads(listing.read_text()))
    except (OSError, ValueError, TypeError):
        return None
    is_whole = all(Path(path).is_file() for split in files.splits.values() for _, path in split)
    return files if is_whole else None
