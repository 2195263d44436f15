"""Paths that must be on a file system. Taken as a path, `s3://bucket/run` would be a local folder called `s3:`."""

from pathlib import Path

from tuner.config.urls import is_url, without_credentials
from tuner.errors import UserError

_COPY_YOURSELF = "Give a local or mounted path, and copy the files with your storage's own tool."


def local_path(text: str, described: str, advice: str = _COPY_YOURSELF) -> Path:
    """`described` opens the refusal, as in `--output is s3://bucket/page.html`."""
    if is_url(text):
        raise UserError(
            f"{described.replace(text, without_credentials(text))}, which is a URL, and tune needs a path on a file "
            f"system there.\n{advice}"
        )
    return Path(text).expanduser()
