"""`tune download`: fetch a model ahead of a run, or for a machine with no network."""

import argparse
import hashlib
import logging
import os
import shlex
from fnmatch import fnmatch
from pathlib import Path

from tuner import hub_client
from tuner.compat import stock_configs
from tuner.config.local_paths import local_path
from tuner.config.saved_adapter import adapter_files
from tuner.errors import UserError
from tuner.models import model_folder
from tuner.models.model_folder import BIN, BIN_INDEX, INDEX, read_json, sha256, weights_entry

log = logging.getLogger("tuner")

_NOTICES = ["README.md", "LICENSE*", "NOTICE*", "USE_POLICY*"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo", metavar="REPO", help="a hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--output-dir",
        "--output_dir",
        metavar="D",
        help="a folder for it (the cache, and links in /tmp/NAME)",
    )
    parser.add_argument("--revision", help="a branch, tag or commit (main)")
    parser.add_argument("--hf-token", "--hf_token", metavar="T", help="for gated models (HF_TOKEN, or your login)")
    parser.add_argument(
        "--ignore-patterns",
        "--ignore_patterns",
        action="append",
        default=[],
        metavar="P",
        help="files to leave out, as patterns with commas between",
    )
    parser.add_argument("--source", choices=["huggingface", "kaggle"], help="only huggingface is read")
    parser.add_argument("--kaggle-username", "--kaggle-api-key", dest="kaggle", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    """Only what a run reads, and the licence: many repositories hold the same weights again in other formats."""
    if args.source == "kaggle" or args.kaggle:
        raise UserError("tune does not download from Kaggle. Name the model's Hugging Face id, without those flags.")
    name, revision, token = args.repo, args.revision, args.hf_token
    destination = local_path(args.output_dir, f"--output-dir is {args.output_dir}") if args.output_dir else None
    ignored = [pattern.strip() for patterns in args.ignore_patterns for pattern in patterns.split(",")]
    listing = hub_client.list_files(name, revision, token)
    wanted = _wanted_files(name, listing, ignored, token)
    if not wanted:
        raise UserError(f"--ignore-patterns leaves no file of {name} to download.")

    folder = destination or hub_client.cached_folder(name, revision)
    remote = {file: hub_client.remote_file(name, listing.commit, file, token) for file in wanted}
    missing = [file for file in wanted if folder is None or not (folder / file).exists()]
    for file in sorted(wanted):
        if destination and os.path.lexists(destination / file):
            _refuse_to_replace(destination / file, remote[file], name)
    hub_client.check_room(name, folder or hub_client.cache_folder(), sum(remote[file].size for file in missing))
    if destination is None:
        folder = hub_client.download(name, listing.commit, wanted, token)
        hub_client.remember_revision(name, revision, wanted[0], token)
    elif missing:
        hub_client.download(name, listing.commit, missing, token, destination)
    if not any(file.endswith((".safetensors", ".bin")) for file in wanted):
        log.warning("--ignore-patterns leaves out the weights that tune reads; those in Meta's original/ are not read.")
    if destination is None and folder is not None:
        _link(folder, wanted, stock_configs.DOWNLOADS / name.rpartition("/")[2])
    print(folder)


def _wanted_files(name: str, listing: hub_client.Listing, ignored: list[str], token: str | None) -> list[str]:
    def is_ignored(file: str) -> bool:
        return any(fnmatch(file, pattern) for pattern in ignored)

    listed = listing.files
    wanted = [file for file in listed if model_folder.is_small_file(file) or any(fnmatch(file, p) for p in _NOTICES)]
    # With one format left out, the other is wanted, and not the first one's index.
    left_out = {file.rpartition(".")[2] for file in listed if is_ignored(file)}
    others = [file for file in listed if file.removesuffix(".index.json").rpartition(".")[2] not in left_out]
    entry = weights_entry(others if weights_entry(others) in others else listed)
    if entry in (BIN, BIN_INDEX):
        wanted = [file for file in wanted if file != INDEX]
    if entry in (INDEX, BIN_INDEX):
        index = hub_client.download(name, listing.commit, [entry], token) / entry
        wanted += [entry, *sorted(set(read_json(index)["weight_map"].values()))]
    elif entry in listed:
        wanted.append(entry)
    elif adapter := adapter_files(listed):
        wanted += adapter
    else:
        raise UserError(model_folder.no_weights(name))
    return [file for file in dict.fromkeys(wanted) if not is_ignored(file)]


def _link(cached: Path, files: list[str], folder: Path) -> None:
    """torchtune's configs look for a model in its default folder. Links put it there at no cost in disk."""
    links = {folder / file: (cached / file).resolve() for file in files}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (obstacle := _obstacle(folder, cached)):
            for link, target in links.items():
                link.parent.mkdir(parents=True, exist_ok=True)
                if not link.is_symlink():
                    link.symlink_to(target)
    except OSError as error:
        obstacle = f"cannot be written ({error.strerror})"
    if obstacle:
        log.warning(
            f"{folder} {obstacle}, so the model was not linked there.\n"
            f"If a config of torchtune's names that folder, add {shlex.quote(f'checkpointer.checkpoint_dir={cached}')}."
        )
    else:
        log.info(f"Its files are also linked into {folder}.")


def _obstacle(folder: Path, cached: Path) -> str | None:
    """Anyone may make a folder in /tmp, so ours is one that holds nothing but links to this very download."""
    if folder.is_symlink():
        return "is a link to another folder"
    if folder.stat().st_uid != os.geteuid():
        return "belongs to another user"
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if not (path.readlink() == (cached / name).resolve() if path.is_symlink() else path.is_dir()):
            return f"already holds {name}, which is not from this download"
    return None


def _refuse_to_replace(path: Path, remote: hub_client.RemoteFile, name: str) -> None:
    if path.is_file() and path.stat().st_size == remote.size:
        # The hub names a small file by its Git blob hash.
        ours = (
            sha256(path) if remote.sha256 else hashlib.sha1(b"blob %d\0" % remote.size + path.read_bytes()).hexdigest()
        )
        if ours == remote.etag:
            return
    raise UserError(f"{path} already exists and differs from that of {name}.\nChoose another --output-dir.")
