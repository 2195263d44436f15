"""Markdown in which users' text stays text, and which tune rewrites only while nobody else has."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from tuner.core import atomic_files
from tuner.core.terminal import one_line

_SEAL = "\n<!-- tune updates this file until someone edits it: {} -->\n"


def code(value: object) -> str:
    """A code span, in which neither markup nor an address means anything."""
    text = one_line(str(value)) or " "
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if text.strip() and text != text.strip("` ") else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def as_json(value: Any) -> str:
    """On one line, so that it can close neither a fence nor a here-document."""
    return one_line(json.dumps(value, ensure_ascii=False))


def cell(text: str) -> str:
    return text.replace("|", r"\|")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines)


def sealed(text: str) -> bytes:
    return (text + _SEAL.format(xxhash.xxh3_64_hexdigest(text.encode()))).encode()


def unsealed(content: bytes) -> str | None:
    """The text that `sealed` was given; None once someone has edited it."""
    text = content[: -len(sealed(""))].decode(errors="replace")
    return text if sealed(text) == content else None


def replace_section(path: Path, heading: str, body: str) -> bool:
    """False, and nothing is written, unless the file is as tune left it."""
    if path.is_symlink() or not path.is_file():
        return False
    text = unsealed(path.read_bytes())
    if text is None:
        return False
    section = re.compile(rf"^(## {heading}\n\n).*?(?=\n\n## )", re.MULTILINE | re.DOTALL)
    with atomic_files.writing(path):
        atomic_files.replace_file(path, sealed(section.sub(lambda match: match[1] + body, text, count=1)))
    return True
