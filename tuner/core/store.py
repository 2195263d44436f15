"""A place in any file system that fsspec knows, such as a prefix in an S3 or GCS bucket."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tuner.config.urls import scrubbed, without_credentials
from tuner.core.terminal import one_line
from tuner.errors import UserError, did_you_mean

_PACKAGES = {
    **dict.fromkeys(["s3", "s3a"], "s3fs"),
    **dict.fromkeys(["gs", "gcs"], "gcsfs"),
    **dict.fromkeys(["az", "abfs"], "adlfs"),
    **dict.fromkeys(["sftp", "ssh"], "paramiko"),
}
_BUCKETS = ("s3://", "s3a://", "gs://", "gcs://")
_LONGEST_CAUSE = 300


def is_inside(name: str) -> bool:
    """Whether a name that a store gave stays within the folder that it is joined to. An object's key may be `../x`."""
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))


class Store:
    """Files are named relative to the URL. Failures are the library's own, until `explained` words them."""

    def __init__(self, url: str, described: str) -> None:
        """`described` opens a refusal, as in `sync_to is s3://bucket/run (my.yaml, line 3)`."""
        self._url = url
        self.described = described
        self.shown = without_credentials(url).rstrip("/")
        for protocol in (link.partition("://")[0] for link in url.split("::") if "://" in link):
            self._require_driver(protocol)
        if url != without_credentials(url) and url.startswith(_BUCKETS):
            raise UserError(
                f"{described}, with a login in it, which that store does not take.\n"
                "Remove it, and give the credentials in the store's own way, such as AWS_ACCESS_KEY_ID."
            )
        with self.explained("opened"):
            self.fs, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        self.root: str = root.rstrip("/")

    @property
    def local_folder(self) -> Path | None:
        return Path(self.root) if isinstance(self.fs, LocalFileSystem) else None

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """`action` completes "which cannot be ..."."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each driver has errors of its own, and they share no base
            raise UserError(
                f"{self.described}, which cannot be {action}: {self.cause(error)}.\n"
                "Check the address, that the bucket exists, and this machine's credentials for it."
            ) from None

    def cause(self, error: BaseException) -> str:
        text = one_line(scrubbed(str(error), self._url))[:_LONGEST_CAUSE].rstrip(". ")
        return f"{text} ({type(error).__name__})" if text else type(error).__name__

    def names_in(self, folder: str = "") -> list[str]:
        """The files and folders directly in a folder."""
        self.fs.invalidate_cache()
        with suppress(FileNotFoundError):
            path = self._path(folder)
            found = {each.rstrip("/") for each in self.fs.ls(path, detail=False)}
            return sorted(posixpath.basename(each) for each in found if each != path)
        return []

    def files_under(self, folder: str = "") -> dict[str, dict[str, Any]]:
        """fsspec's details of each file, by its name relative to the URL."""
        self.fs.invalidate_cache()
        found = self.fs.find(self._path(folder), detail=True)
        named = {path.removeprefix(f"{self.root}/"): details for path, details in found.items()}
        return {name: details for name, details in named.items() if is_inside(name)}

    def size(self, name: str) -> int | None:
        """None for a file that is not there. Unlike a listing, this never passes over a failure."""
        with suppress(FileNotFoundError):
            return self.fs.info(self._path(name))["size"]
        return None

    def read(self, name: str) -> bytes:
        return self.fs.cat_file(self._path(name))

    def create(self, name: str, content: bytes) -> None:
        """Raises FileExistsError. Of two calls at once only one succeeds, on S3, GCS and a local disk."""
        path = self._writable(name)
        if self.local_folder:  # where fsspec's "create" would look first, and write then
            with self.fs.open(path, "xb") as file:
                file.write(content)
            return
        try:
            self.fs.pipe_file(path, content, mode="create")
        except OSError as error:  # s3fs recognises the refusal only in AWS's own wording
            if self.fs.exists(path):
                raise FileExistsError(name) from error
            raise

    def upload(self, file: Path, name: str) -> None:
        self.fs.put_file(str(file), self._writable(name))

    def download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.fs.get_file(self._path(name), str(file))

    def copy(self, name: str, new_name: str) -> None:
        self.fs.cp_file(self._path(name), self._writable(new_name))

    def remove(self, name: str) -> None:
        """One file, and the folders that this leaves empty."""
        with suppress(FileNotFoundError):
            self.fs.rm_file(self._path(name))
        with suppress(OSError):
            while self.local_folder and (name := posixpath.dirname(name)):
                self.fs.rmdir(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def _writable(self, name: str) -> str:
        path = self._path(name)
        # fsspec's asynchronous drivers are those of object stores. They have no folders, and would make the bucket.
        if not self.fs.async_impl:
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return path

    def _require_driver(self, protocol: str) -> None:
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            package = _PACKAGES.get(protocol)
            advice = f"Install it with `pip install {package}`." if package else str(error)
            raise UserError(f"{self.described}, but fsspec's driver for {protocol}:// is missing.\n{advice}") from None
        except ValueError:
            raise UserError(
                f"{self.described}, but fsspec knows no protocol {protocol}."
                f"{did_you_mean(protocol.lower(), fsspec.available_protocols(), cutoff=0.5)}"
            ) from None
