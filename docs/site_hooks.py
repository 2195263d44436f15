"""MkDocs hooks, with which the same Markdown reads correctly in the repository and on the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_OUTSIDE_DOCS = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "LICENSE", "examples/finetune.ipynb"]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Give each page its path in the repository, so that links between docs/ and the root need no rewriting."""
    docs = Path(config.docs_dir)
    in_docs = [file for file in files if file.src_dir == config.docs_dir]
    for file in in_docs:
        files.remove(file)
    paths = [f"{docs.name}/{file.src_uri}" for file in in_docs if file.inclusion.is_included()]
    for path in [*_OUTSIDE_DOCS, *paths]:
        files.append(File(path, str(docs.parent), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """GitHub needs a backslash before a pipe in a table's code. Python-Markdown would show that backslash."""

    def unescaped(row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda code: code[0].replace("\\|", "|"), row[0])

    return re.sub(r"^\|.*", unescaped, markdown, flags=re.MULTILINE)
