"""The tokenised rows of one config section, as they lie in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tuner.config.schema.data import COLUMN_ALIASES
from tuner.data.format_tokenization import FormatPairTokenizer, FormatRowTokenizer
from tuner.data.held_out import RowHashes
from tuner.data.images.image_table import FILES, ImageTable, changed_files
from tuner.data.label_tokenization import LABELS, FormatLabelledTokenizer, LabelledTokenizer
from tuner.data.notes import (
    CUT_AWAY,
    EMPTY,
    END_WRITTEN_TWICE,
    MARKER_AS_TEXT,
    SAME_SIDES,
    SAME_WHEN_CUT,
    SKIPPED,
    FileName,
    Note,
    Notes,
    Place,
    counted,
    in_section,
)
from tuner.data.packing import pack_length
from tuner.data.pair_tokenization import PairTokenizer
from tuner.data.prompt_tokenization import PROMPTS, PromptRecords, PromptTokenizer
from tuner.data.readers.identity import TURN
from tuner.data.readers.image_parts import NO_TOWER
from tuner.data.readers.image_rows import image_folders
from tuner.data.readers.sources import Section, open_rows
from tuner.data.token_cache import Entry, code_version, digest_of
from tuner.data.tokenization import ROW, SEQUENCE, TOKEN, RowTokenizer
from tuner.data.tokenizer import Tokenizer
from tuner.data.tool_definitions import tool_definitions
from tuner.errors import UserError

# The keys that decide a section's tokens, beside the content of its rows.
_KEYED = (
    "format",
    "column_map",
    "columns",
    "prompt_style",
    "add_end_token",
    "encoding",
    "delimiter",
    "text_unit",
    "system_prompt",
    "train_on_input",
    "drop_reasoning",
    "on_error",
)
# For each kind of row: by the chat template, and by a fixed format.
_TOKENIZERS: dict[str, tuple[type[RowTokenizer], type[RowTokenizer]]] = {
    "single": (RowTokenizer, FormatRowTokenizer),
    "pair": (PairTokenizer, FormatPairTokenizer),
    "labelled": (LabelledTokenizer, FormatLabelledTokenizer),
    "prompt": (PromptTokenizer, PromptTokenizer),  # the config refuses a fixed format
}


@dataclass
class Corpus:
    """Small enough to send to every rank, each of which maps the arrays on first use."""

    key: str  # its section
    entry: Entry
    inputs_digest: str  # of the content, tokenizer, template and settings
    files: list[FileName]
    hashes: list[str]
    record: dict[str, Any]
    images: ImageTable | None = None  # None if no row has one

    @cached_property
    def tokens(self) -> np.ndarray:
        return self.entry.array("tokens", TOKEN)

    @cached_property
    def trained(self) -> np.ndarray:
        return self.entry.array("trained", bool)

    @cached_property
    def sequences(self) -> np.ndarray:
        return self.entry.array("sequences", SEQUENCE)

    @cached_property
    def rows(self) -> np.ndarray:
        return self.entry.array("rows", ROW)

    @property
    def row_hashes(self) -> RowHashes:
        hashes = RowHashes(self.rows, self.entry.array("turns", TURN), self.hashes)
        return hashes._replace(images=self.images.row_images) if self.images else hashes

    @cached_property
    def notes(self) -> Notes:
        return Notes(
            (kind, Note(count, [Place(*at) for at in places], {text: Place(*at) for text, at in details.items()}))
            for kind, (count, places, details) in self.record["notes"].items()
        )

    @property
    def has_pairs(self) -> bool:
        """Whether each row is two sequences: chosen, then rejected."""
        return "chosen" in self.record["parts"] and not self.has_labels

    @property
    def has_labels(self) -> bool:
        """Whether each row is one sequence, which is labelled desirable or not."""
        return LABELS in self.record

    @cached_property
    def labels(self) -> np.ndarray:
        return self.entry.array(LABELS, bool)

    @property
    def has_prompts(self) -> bool:
        """Whether each row is one sequence with nothing trained, for the model to complete."""
        return PROMPTS in self.record

    @cached_property
    def prompts(self) -> PromptRecords:
        return PromptRecords(self.entry)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def places(self, rows: np.ndarray) -> list[Place]:
        return [Place(int(row["file"]), int(row["line"])) for row in self.rows[rows]]

    def findings(self, most: int = 5) -> list[tuple[bool, str]]:
        """What the user should know about these rows, each after whether it deserves a warning."""
        encodings = [f"{self.files[file].name} {notice}" for file, notice in self.record["encodings"]]
        if len(encodings) > most:
            encodings[most:] = [f"{counted(len(encodings) - most, 'more file')}: not UTF-8"]
        return [(True, in_section(text, self.key)) for text in encodings] + self.notes.sentences(
            self.key, self.files, most
        )


def load_corpus(section: Section, tokenizer: Tokenizer, max_length: int, group_by: str | None) -> Corpus:
    _check_image_keys(section, has_tower=tokenizer.images is not None)
    source = open_rows(section)
    settings = [getattr(section.keys, name) for name in _KEYED]
    inputs_digest = digest_of(
        source.content, tokenizer.digest, settings, pack_length(section.cfg, max_length), group_by
    )
    if tokenizer.default_system_prompt is not None:
        inputs_digest = digest_of(inputs_digest, tokenizer.default_system_prompt)
    if tools := tool_definitions(section.cfg):
        inputs_digest = digest_of(inputs_digest, tools)
    tokenizing, by_format = _TOKENIZERS[section.row_kind]
    if section.cfg.tokenizer.format:
        inputs_digest = digest_of(inputs_digest, section.cfg.tokenizer.format, section.cfg.tokenizer.role_tags)
        tokenizing = by_format
    store, folders = tokenizer.images, image_folders(section.keys, source.files)
    processor_digest = store and store.processor.digest
    entry = _current_entry(
        digest_of(
            inputs_digest, tokenizing.__name__, max_length, tokenizer.end_tokens, processor_digest, code_version()
        ),
        folders,
        lambda folder: tokenizing(section, source, tokenizer, max_length, group_by).write(folder),
    )
    record = entry.record()
    files = [FileName(file.name, unit) for file, unit in zip(source.files, record["units"], strict=True)]
    corpus = Corpus(section.key, entry, inputs_digest, files, source.hashes, record)
    if store and "images" in record:
        corpus.images = ImageTable(entry, store, [folder.absolute() for folder in folders])
        corpus.inputs_digest = digest_of(inputs_digest, record["images_digest"], processor_digest)
    # What changes the tokens of a few rows enters the digest only where there are such rows, so that other runs resume.
    if (longest := int(corpus.sequences["length"].max(initial=0))) > pack_length(section.cfg, max_length):
        corpus.inputs_digest = digest_of(corpus.inputs_digest, longest)
    if corpus.notes.count(MARKER_AS_TEXT) or corpus.notes.count(END_WRITTEN_TWICE):
        corpus.inputs_digest = digest_of(corpus.inputs_digest, tokenizer.end_tokens)
    _check(corpus, section, max_length)
    return corpus


def _current_entry(name: str, folders: list[Path], write: Callable[[Path], Any]) -> Entry:
    """An entry's name cannot cover its image files, which only reading the rows finds. Changed ones lead to another."""
    while not (entry := Entry(name)).ensure(write) and (changes := changed_files(entry, folders)):
        name = digest_of(name, changes)
    return entry


def _check_image_keys(section: Section, has_tower: bool) -> None:
    keys = section.keys
    if not has_tower:
        section.refuse_set(("image_dir",), NO_TOWER)
        if keys.column_map.keys() & {"image", "images"}:
            raise UserError(f"{section.describe('column_map')}, but {NO_TOWER}.")
    if keys.image_dir is not None and not Path(keys.image_dir).expanduser().is_dir():
        raise UserError(f"{section.describe('image_dir')}, but there is no such folder.")


def _check(corpus: Corpus, section: Section, max_length: int) -> None:
    notes, read = corpus.notes, corpus.record["rows_read"]
    described = section.describe("_component_" if section.keys._component_ else "path")

    def noted(*kinds: str) -> str:
        chosen = Notes({kind: notes[kind] for kind in kinds if kind in notes})
        return "\n".join(text for _, text in chosen.sentences(corpus.key, corpus.files))

    if notes.count(SKIPPED) > section.keys.max_skipped * read:
        raise UserError(
            f"{section.describe('max_skipped')}, but {notes.count(SKIPPED) / read:.0%} of the {counted(read, 'row')} "
            f"are broken. Fix them, or raise that share.\n{noted(SKIPPED)}"
        )
    if not len(corpus.rows):
        if same := noted(SAME_SIDES, SAME_WHEN_CUT):
            raise UserError(f"{described}, which has no pair whose two answers differ, so nothing to train.\n{same}")
        if notes.count(CUT_AWAY):
            cause = section.cfg.describe("tokenizer.max_seq_len")
            raise UserError(
                f"{cause}, and no answer in {corpus.key} starts within {max_length:,} tokens, so there is nothing to "
                f"train. Raise it, or shorten the prompts.\n{noted(CUT_AWAY)}"
            )
        if read:
            raise UserError(
                f"{described}, which has nothing to train. A row needs text, or an assistant's answer that is not "
                f"empty and does not have weight 0.\n{noted(EMPTY, SKIPPED, 'unused_columns')}"
            )
        if notes.count("filtered"):
            raise UserError(f"{section.describe('transform')}, which left out every row. It must return the row.")
        sliced = f" within {corpus.key}.split={section.keys.split}" if section.keys.split else ""
        raise UserError(f"{described}, which has no rows{sliced}, so there is nothing to train.")
    if not ((files := corpus.entry.folder / FILES).exists() and files.stat().st_size):
        section.refuse_set(("image_dir",), "no row names an image file")
    for part, column in section.keys.column_map.items():
        if COLUMN_ALIASES.get(part, part) not in corpus.record["parts"]:
            raise UserError(f"{section.describe('column_map')}, but no row has the column {column!r}. Correct it.")
