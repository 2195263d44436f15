"""Paths that must be on a file system. Taken as a path, `s3://bucket/run` would be a local folder called `s3:`."""

import re
from pathlib import Path

from tuner.errors import UserError

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")


def local_path(text: str, described: str) -> Path:
    """`described` opens the refusal, as in `--output is s3://bucket/page.html`."""
    if _URL.match(text):
        raise UserError(
            f"{described}, which is a URL, and tune needs a path on a file system there.\n"
            "Give a local or mounted path, and copy the files with your storage's own tool."
        )
    return Path(text).expanduser()
