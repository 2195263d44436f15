"""`tune push`: upload an export or an adapter to the Hugging Face hub."""

import argparse
import logging
import sys

from tqdm import tqdm

from tuner.config.local_paths import local_path
from tuner.core.terminal import one_line
from tuner.errors import UserError

log = logging.getLogger("tuner")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="an export, an adapter, or a run, which means its final/")
    parser.add_argument("repo", metavar="REPO", help="a hub id, such as acme/support-bot; it is made if it is new")
    parser.add_argument("--public", action="store_true", help="let anyone download it (private)")
    parser.add_argument(
        "--base-model", "--base_model", metavar="ID", help="the hub id of an adapter's base, if that was a local folder"
    )
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="list what would be sent, and send nothing")


def run(args: argparse.Namespace) -> None:
    path = local_path(args.folder, f"The folder is {args.folder}")

    from tuner.run.publish.hub_repo import HubRepo, check_hub_id, size_of  # imports torch
    from tuner.run.publish.model_upload import model_upload

    check_hub_id(args.repo, "The repo")
    if args.base_model is not None:
        check_hub_id(args.base_model, "--base-model")
    try:
        upload = model_upload(path, args.base_model)
        repo = HubRepo(args.repo, args.public)
        commit = repo.plan(upload.files)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None

    print(f"From {upload.folder} to {args.repo}, {'public' if args.public else 'private'}:")
    for name, content in commit.files.items():
        print(f"  {tqdm.format_sizeof(size_of(content), 'B'):>8}  {one_line(name)}")
    for heading, names in {
        "Left out": upload.left_out,
        "Deleted there, from the last push": commit.deleted,
        "Kept as someone wrote it there": commit.kept,
    }.items():
        if names:
            print(one_line(f"{heading}: {', '.join(names)}"))
    if repo.becomes_public:
        log.warning(f"{args.repo} is private. This push makes it public, with the models of its earlier commits.")
    sys.stdout.flush()  # the list comes before the upload, in a log file too
    print("Nothing was sent." if args.dry_run else repo.push(commit))
