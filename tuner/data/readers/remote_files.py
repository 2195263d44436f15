"""Data files at a URL. Those that a section reads are copied into the cache, and then read as any local file is."""

import glob
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tuner.config.urls import QUERY_LEFT_OUT, is_web_address
from tuner.core import atomic_files
from tuner.core.store import Store, is_inside
from tuner.core.terminal import printable
from tuner.data.readers import file_discovery
from tuner.data.token_cache import cache_folder, digest_of
from tuner.errors import UserError

log = logging.getLogger("tuner")


def fetch_files(url: str, wanted: file_discovery.Wanted) -> list[tuple[str, Path]]:
    """The files of one split: each one's URL without credentials, and its copy here."""
    if url.endswith(QUERY_LEFT_OUT):
        raise UserError(
            f"{wanted.described}, without the query that it had. That was not stored, since it may hold a secret.\n"
            f"Set {wanted.key}.path to the whole address again. To keep it with a run, give it as ${{oc.env:NAME}}."
        )
    store = Store(url, wanted.described)
    if is_web_address(url):  # which has no listing, and does not say reliably when it has changed
        _refuse_subset(wanted)
        name = Path(unquote(urlsplit(url).path)).name
        return [(store.shown, _copy(store, url, name if is_inside(name) else "rows", version=None))]
    with store.explained("read"):
        parent, files, is_folder = _listing(store)
    if not files:
        raise UserError(f"{wanted.described}, but there is no such file.")
    if not is_folder:
        _refuse_subset(wanted)
    shown = store.shown.removesuffix(store.root.removeprefix(parent))
    return [
        (f"{shown}/{name}", _copy(store, f"{parent}/{name}", Path(name).name, files[name]))
        for name in _chosen(list(files), is_folder, shown, wanted)
    ]


def _refuse_subset(wanted: file_discovery.Wanted) -> None:
    if wanted.subset is not None:
        raise UserError(f"{wanted.described}, which is no folder, so {wanted.key}.name has no use. Remove it.")


def _listing(store: Store) -> tuple[str, dict[str, dict[str, Any]], bool]:
    """The folder that the URL lies in or names, its files that the URL means, and whether it names that folder."""
    fs, root = store.fs, store.root
    parts = root.split("/")
    first_pattern = next((index for index, part in enumerate(parts) if glob.has_magic(part)), None)
    try:
        details = fs.info(root)
    except FileNotFoundError:
        details = None
    is_folder = details is not None and details["type"] == "directory"
    if is_folder:
        parent, found = root, fs.find(root, detail=True)
    elif details:
        parent, found = root.rpartition("/")[0], {root: details}
    else:
        parent, found = "/".join(parts[:first_pattern]), fs.glob(root, detail=True) if first_pattern else {}
    named = {path.removeprefix(parent).removeprefix("/"): each for path, each in found.items()}
    return parent, {name: each for name, each in named.items() if each["type"] == "file" and is_inside(name)}, is_folder


def _chosen(names: list[str], is_folder: bool, shown: str, wanted: file_discovery.Wanted) -> list[str]:
    """By the rules for local files, which go by names alone. Empty files stand in: no other split is fetched."""
    with tempfile.TemporaryDirectory(prefix="tune-") as scratch:
        atomic_files.write_files(Path(scratch), dict.fromkeys(names, b""))
        pattern = scratch if is_folder else f"{scratch}/**"
        paths = file_discovery.find_files(pattern, wanted._replace(shown_folder=shown))
        return [path.relative_to(scratch).as_posix() for path in paths]


def _copy(store: Store, path: str, name: str, version: dict[str, Any] | None) -> Path:
    """`version` is what the listing says of the file. A copy is used again for as long as that stays the same."""
    versions = cache_folder().with_name("downloads") / digest_of(store.shown, path.partition("?")[0])
    stamp = version and sorted((key, str(value)) for key, value in version.items())
    copy = versions / digest_of(stamp) / name
    if version and copy.is_file():
        return copy
    log.info("%s", printable(f"Downloading {name}."))
    partial = copy.with_name(f".{os.getpid()}.partial")
    with atomic_files.writing(versions, UserError):
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            with store.explained("read"):
                store.fs.get_file(path, str(partial))
            atomic_files.publish(partial, copy)
        finally:
            partial.unlink(missing_ok=True)
        for outdated in set(versions.iterdir()) - {copy.parent}:
            shutil.rmtree(outdated, ignore_errors=True)
    return copy
