"""Requests to the Hugging Face hub, through its own client, with its refusals put as what to do next."""

import glob
import logging
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, validate_repo_id

from tuner.errors import UserError

log = logging.getLogger("tuner")

_PATIENCE_S = 20
_PAUSES_S = (1, 4, 15)  # before each further try of a download that met a server error


class Listing(NamedTuple):
    commit: str
    files: list[str]


@dataclass(frozen=True)
class RemoteFile:
    size: int
    etag: str

    @property
    def sha256(self) -> str | None:
        """The hub knows it for large files only."""
        return self.etag if re.fullmatch(r"[0-9a-f]{64}", self.etag) else None


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def cached_folder(name: str, revision: str | None, file: str = "config.json") -> Path | None:
    """The cache's folder of that revision, if it holds `file`."""
    path = hf.try_to_load_from_cache(name, file, revision=revision)
    return Path(path).parents[file.count("/")] if isinstance(path, str) else None


def fetch(name: str, revision: str | None, choose: Callable[[list[str]], list[str]], cached: Path | None) -> Path:
    """Download the files that `choose` picks into the cache. `cached` serves where the hub gives no answer."""
    try:
        listing = list_files(name, revision)
    except UserError as refusal:
        if cached is None or isinstance(refusal.__cause__, errors.RevisionNotFoundError):
            raise
        if not constants.HF_HUB_OFFLINE:
            log.warning(f"The hub gave no answer about {name}, so the copy in the cache is used.")
        return cached
    files = choose(listing.files)
    folder = download(name, listing.commit, files)
    remember_revision(name, revision, files[0])
    return folder


def list_files(name: str, revision: str | None, token: str | None = None) -> Listing:
    """`model_info` never retries, so this asks through the client's backoff. With no network it fails at once."""
    with explained(name, revision):
        validate_repo_id(name)
        url = f"{constants.ENDPOINT}/api/models/{name}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
        headers = build_hf_headers(token=token)
        response = http_backoff("GET", url, headers=headers, timeout=_PATIENCE_S, retry_on_exceptions=())
        hf_raise_for_status(response)
        info = response.json()
        return Listing(info["sha"], [file["rfilename"] for file in info.get("siblings") or []])


@cache
def remote_file(name: str, revision: str | None, file: str, token: str | None = None) -> RemoteFile:
    with explained(name, revision, file):
        url = hf.hf_hub_url(name, file, revision=revision)
        found = hf.get_hf_file_metadata(url, token=token, timeout=_PATIENCE_S, retry_on_errors=True)
    return RemoteFile(found.size or 0, found.etag or "")


def download(name: str, commit: str, files: list[str], token: str | None = None, folder: Path | None = None) -> Path:
    """The folder that now holds the files: `folder`, or else one in the cache that is named for the commit."""
    if folder is None and all(cached := [cached_folder(name, commit, file) for file in files]) and cached[0]:
        return cached[0]  # without the client's progress bars
    patterns = [glob.escape(file) for file in files]
    snapshot = partial(
        hf.snapshot_download, name, revision=commit, allow_patterns=patterns, token=token, local_dir=folder
    )
    with explained(name, commit):
        # The client retries every request but a file's content after a 5xx. Whole files are not fetched again.
        for pause in _PAUSES_S:
            try:
                return Path(snapshot())
            except errors.HfHubHTTPError as error:
                if error.response.status_code < 500:
                    raise
                time.sleep(pause)
        return Path(snapshot())


def remember_revision(name: str, revision: str | None, cached_file: str, token: str | None = None) -> None:
    """Have the cache note which commit a branch or tag is, for use offline."""
    with explained(name, revision, cached_file):
        hf.hf_hub_download(name, cached_file, revision=revision, token=token)


def check_room(name: str, folder: Path, size: int) -> None:
    free = shutil.disk_usage(next(path for path in [folder, *folder.absolute().parents] if path.exists())).free
    if size > free:
        raise UserError(
            f"{name} needs {size / 2**30:,.1f} GiB, and the disk of {folder} has {free / 2**30:,.1f} GiB free.\n"
            "Make room, or use a larger disk: HF_HOME moves the cache, and `tune download` takes --output-dir."
        )


@contextmanager
def explained(name: str, revision: str | None, file: str | None = None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's network errors differ between its releases, and share no base
        raise UserError(_explain(error, name, revision, file)) from error


def _explain(error: BaseException, name: str, revision: str | None, file: str | None) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated, and you have no access to it yet.\n"
            f"Accept its licence at https://huggingface.co/{name}, then {log_in}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision}.\nGive one of its branches, tags or commits, or none for main."
    if isinstance(error, errors.EntryNotFoundError) and status == 404:
        return f"{name} is incomplete on the hub: it has no {file or 'file that it lists'}."
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"{name} is neither a folder here nor a model that the hub lets you read.\n"
            f"Check the spelling (a hub id is owner/name). If the model is private or gated, {log_in}."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"{name} cannot be stored: {error}.\nMake room, or set HF_HOME to a folder that you can write to."
    cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"the hub cannot be reached ({_brief(error)})"
    return (
        f"{f'{file} of ' if file else ''}{name} is not on this machine, and {cause}.\n"
        f"With a network, run `tune download {shlex.quote(name)} --output-dir FOLDER`; then name that folder instead."
    )


def _brief(error: BaseException) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)
