"""Reading a model card."""

import json
import subprocess

from markdown_it import MarkdownIt

PARSER = MarkdownIt("commonmark").enable("table")


def card(folder):
    return (folder / "README.md").read_text()


def requests_in(text):
    """The bodies that a real shell hands to curl."""
    scripts = [token.content for token in PARSER.parse(text) if token.type == "fence" and "curl" in token.content]
    return [json.loads(subprocess.check_output(["sh", "-c", "curl() { cat; }\n" + script])) for script in scripts]
