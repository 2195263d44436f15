"""Requests to the Hugging Face hub, with its refusals put as what to do next."""

import logging
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from tuner.errors import UserError
from tuner.models.model_folder import BIN_INDEX, INDEX, SHA256, WEIGHTS, no_such_folder, weights_entry

log = logging.getLogger("tuner")

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tune.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "spiece.model",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "*processor_config.json",
    INDEX,
]
_PATIENCE_S = 20


@dataclass(frozen=True)
class RemoteFile:
    size: int
    etag: str

    @property
    def sha256(self) -> str | None:
        """The hub knows it for large files only."""
        return self.etag if SHA256.fullmatch(self.etag) else None


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def cached_folder(name: str, revision: str | None) -> Path | None:
    config = hf.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def open_model(name: str, revision: str | None, only_config: bool = False) -> Path:
    """Fetch all but the weights. The folder is in the hub's cache, and its name is the commit."""
    try:
        files = list_files(name, revision)
    except UserError as refusal:
        folder = cached_folder(name, revision)
        if folder is None or isinstance(refusal.__cause__, errors.RevisionNotFoundError):
            raise
        if not constants.HF_HUB_OFFLINE:
            log.warning(f"The hub gave no answer about {name}, so the copy in the cache is used.")
        return folder
    if "config.json" not in files:
        raise UserError(f"{name} has no config.json, so it is not a whole model in Hugging Face format.")
    if WEIGHTS in files:
        files = [file for file in files if file != INDEX]  # a stale index would name other weights
    # By the user's own revision, so that the cache learns which commit that is, for use offline.
    with explained(name, revision):
        folder = Path(hf.hf_hub_download(name, "config.json", revision=revision)).parent
        if not only_config:
            download(
                name, folder.name, [f for f in files if is_small_file(f) or f == weights_entry(files) == BIN_INDEX]
            )
    return folder


def is_small_file(file: str) -> bool:
    return any(fnmatch(file, pattern) for pattern in _SMALL_FILES)


def list_files(name: str, revision: str | None, token: str | None = None) -> list[str]:
    with explained(name, revision):
        info = hf.model_info(name, revision=revision, token=token, timeout=_PATIENCE_S)
    return [file.rfilename for file in info.siblings or []]


@cache
def remote_file(name: str, revision: str | None, file: str, token: str | None = None) -> RemoteFile:
    with explained(name, revision, file):
        found = hf.get_hf_file_metadata(hf.hf_hub_url(name, file, revision=revision), token=token, timeout=_PATIENCE_S)
    return RemoteFile(found.size or 0, found.etag or "")


def download(
    name: str, revision: str | None, files: list[str], token: str | None = None, folder: Path | None = None
) -> list[Path]:
    def fetch(file: str) -> Path:
        with explained(name, revision, file):
            return Path(hf.hf_hub_download(name, file, revision=revision, token=token, local_dir=folder))

    threads = ThreadPoolExecutor(4)
    try:
        return list(threads.map(fetch, files))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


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
        if file == WEIGHTS:
            return f"{name} has no safetensors weights, nor .bin ones.\nChoose a copy of it that has them."
        return f"{name} is incomplete on the hub: it has no {file}."
    if "/" in name and Path(name).parent.is_dir() and file is None:  # runs/frist was never meant as a hub id
        return no_such_folder(name)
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
        f"With a network, run `tune download {name} --output-dir FOLDER`; then set model.path to that folder."
    )


def _brief(error: BaseException) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)
