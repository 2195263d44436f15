"""Pushing a model to a repo of the Hugging Face hub, in one commit that harms nothing which others put there."""

import hashlib
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id

from tuner.core import atomic_files
from tuner.core.terminal import one_line
from tuner.errors import RunError, UserError
from tuner.run.output.run_folder import CARD
from tuner.run.publish.model_upload import affects_loading

RECORD = ".tune_push.json"  # in the repo: the files of the last push, which the next may replace or delete
_SECOND_CARD = "MODEL_CARD.md"  # where the card goes when README.md is someone's own
_CHUNK = 2**22


@dataclass(frozen=True)
class Commit:
    files: dict[str, Path | bytes]
    deleted: list[str]
    kept: list[str]  # someone's own, in place of ours


def check_hub_id(name: str, role: str) -> None:
    try:
        validate_repo_id(name)
        is_valid = "/" in name
    except errors.HFValidationError:
        is_valid = False
    if not is_valid:
        raise UserError(f"{role} is {one_line(name)}, which is not a hub id.\nWrite it as OWNER/NAME.")


def size_of(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


class HubRepo:
    def __init__(self, name: str, public: bool) -> None:
        """Reads what is there, and refuses a repo whose visibility is not the one asked for."""
        self._name, self._public, self._api = name, public, hf.HfApi()
        self._look()

    @property
    def becomes_public(self) -> bool:
        return self._public and self._is_private

    def plan(self, files: dict[str, Path | bytes]) -> Commit:
        files = dict(files)
        hashes = {name: _hashes(content) for name, content in files.items()}
        ours = {name for name, digest in self._hashes.items() if digest in self._last_push.get(name, ())}
        theirs = {name for name, digest in self._hashes.items() if digest not in hashes.get(name, ())} - ours
        theirs -= {RECORD, ".gitattributes"}
        in_the_way = {name for name in theirs if affects_loading(name.removeprefix("adapter/"))}
        in_the_way = {name for name in in_the_way if name in files or affects_loading(name)}
        if in_the_way:
            raise UserError(
                f"{self._name} holds {_listed(in_the_way)}, which tune did not push as they are now, and which this "
                "model would replace or be mixed with.\nDelete or rename them on the hub, or push to another repo."
            )
        if self.becomes_public and theirs:
            raise UserError(
                f"{self._name} is private, and --public would also publish {_listed(theirs)}, which tune did not "
                "push.\nLeave --public out, or make the repo public in its settings on the hub."
            )
        kept = sorted(theirs & files.keys())
        if CARD in kept and _SECOND_CARD not in theirs:
            files[_SECOND_CARD], hashes[_SECOND_CARD] = files[CARD], hashes[CARD]
        files = {name: content for name, content in files.items() if name not in kept}
        files[RECORD] = atomic_files.json_bytes({"format": 1, "files": {name: hashes[name] for name in files}})
        return Commit(files, sorted(ours - files.keys()), kept)

    def push(self, commit: Commit) -> str:
        """Returns the repo's address."""
        with self._explained(RunError):
            if self._head is None:
                self._api.create_repo(self._name, private=not self._public, exist_ok=True)
                before = self._hashes
                self._look()  # someone may have made it meanwhile, and otherwise
                if self._hashes.keys() - before.keys() - {".gitattributes"}:
                    raise RunError(f"{self._name} was filled by someone else meanwhile. Run the same command again.")
            operations: list[hf.CommitOperation] = [hf.CommitOperationDelete(name) for name in commit.deleted]
            operations += [hf.CommitOperationAdd(name, content) for name, content in commit.files.items()]
            self._api.create_commit(
                self._name, operations, commit_message="Upload a model with tune", parent_commit=self._head
            )
            if self.becomes_public:
                self._api.update_repo_settings(self._name, private=False)
        return f"{self._api.endpoint}/{self._name}"

    def _look(self) -> None:
        self._head: str | None = None
        self._is_private = False
        self._hashes: dict[str, str | None] = {}
        self._last_push: dict[str, list[str]] = {}
        with self._explained(UserError):
            try:
                info = self._api.model_info(self._name, files_metadata=True)
            except errors.RepositoryNotFoundError:
                return
            self._head, self._is_private = info.sha, bool(info.private)
            if not (self._is_private or self._public):
                raise UserError(
                    f"{self._name} is public, so anyone could download this model.\n"
                    "Add --public if that is meant, or push to another repo."
                )
            self._hashes = {f.rfilename: f.lfs.sha256 if f.lfs else f.blob_id for f in info.siblings or []}
            if RECORD in self._hashes:
                with tempfile.TemporaryDirectory(prefix="tune-") as scratch:
                    record = self._api.hf_hub_download(self._name, RECORD, revision=self._head, local_dir=scratch)
                    self._last_push = atomic_files.read_json(Path(record)).get("files", {})

    @contextmanager
    def _explained(self, ending: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (UserError, RunError):
            raise
        except Exception as error:  # the client's network errors differ between its releases, and share no base
            status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
            if status in (401, 403):
                raise UserError(
                    f"The hub does not let you write to {self._name}.\nLog in with `hf auth login`, or set HF_TOKEN, "
                    f"using a token that may write to the repos of {self._name.partition('/')[0]}."
                ) from None
            if constants.HF_HUB_OFFLINE:
                raise UserError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it.") from None
            cause = "someone changed the repo meanwhile" if status == 412 else one_line(str(error))[:400].rstrip(".")
            raise ending(
                f"the push to {self._name} failed: {cause}.\n"
                "Run the same command again. Weights that have arrived are not sent twice."
            ) from None


def _hashes(content: Path | bytes) -> list[str]:
    """The hub names a large file by its SHA-256, and a small one as git does."""
    digests = [hashlib.sha256(), hashlib.sha1(b"blob %d\0" % size_of(content), usedforsecurity=False)]
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        while chunk := file.read(_CHUNK):
            for digest in digests:
                digest.update(chunk)
    return [digest.hexdigest() for digest in digests]


def _listed(names: set[str]) -> str:
    return one_line(", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else ""))
