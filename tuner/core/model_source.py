"""Where a model comes from, and what goes with its weights into an export."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.core.architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model that was found, before any weight is read. Every rank holds this; only rank 0 may open `folder`."""

    name: str  # the hub id or folder, as the user gave it
    revision: str | None  # the resolved commit of a hub model; None for a folder
    folder: Path  # has config.json and the tokenizer's files; the weights too, once they are fetched
    config: Mapping[str, Any]  # config.json
    generation_config: Mapping[str, Any]  # generation_config.json; empty if there is none
    architecture: Architecture
    config_only: bool = False  # a rehearsal knows config.json alone: `folder` has no tokenizer and no weights
    setting: str | None = None  # that named it, such as `teacher.path is big (my.yaml, line 3)`

    def describe(self) -> str:
        """To open a message about it."""
        return self.setting or f"model.path is {self.name}"


@dataclass(frozen=True, kw_only=True)
class TokenizerFiles:
    """The tokenizer and chat template as they were trained with, ready to be written into an export."""

    files: Mapping[str, bytes]  # by file name
    vocab_size: int  # the highest token id + 1, added tokens included
    end_token_ids: tuple[int, ...]  # the trained terminators, the most frequent first
    added_token_ids: tuple[int, ...] = ()  # the special tokens that this run adds
