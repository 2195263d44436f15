"""The rows of training, validation and test: selections from corpora, packed or not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tuner.core.batch import Row, TokenSequence
from tuner.data.corpus import Corpus
from tuner.data.held_out import within
from tuner.data.images.grouping import packing_units
from tuner.data.images.store import ImageStore
from tuner.data.notes import describe_places
from tuner.data.packing import pack
from tuner.data.token_cache import Entry, digest_of


@dataclass
class Selection:
    """The examples of one corpus whose group hashes into an interval of [0, 1), with the exceptions that it lists."""

    corpus: Corpus
    low: float = 0.0
    high: float = 1.0
    weight: float = 1.0
    pack_length: int | None = None
    exceptions: list[int] = field(default_factory=list)  # rows of the interval that it lacks, and others that it has
    scored_from: dict[int, int] = field(default_factory=dict)  # by sequence: earlier tokens were seen in training
    rows_together: int = 1  # most sequences about one image that are put into one pack

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def examples(self) -> np.ndarray:
        """Indices into the corpus's rows, in file order."""
        return np.flatnonzero(self.chosen()).astype(np.uint32)

    @cached_property
    def sequences(self) -> np.ndarray:
        """Indices into the corpus's sequences, in file order."""
        return np.flatnonzero(np.repeat(self.chosen(), self.corpus.rows["count"])).astype(np.uint32)

    @property
    def labels(self) -> np.ndarray:
        """Of labelled rows: whether each is desirable."""
        return self.corpus.labels[self.examples]

    def chosen(self) -> np.ndarray:
        """A mask of the corpus's rows."""
        chosen = within(self.corpus.rows["group"], self.low, self.high)
        chosen[self.exceptions] ^= True
        return chosen

    @property
    def packs_entry(self) -> Entry | None:
        if not self.pack_length:
            return None
        settings = self.low, self.high, self.pack_length, self.exceptions, self.rows_together
        return Entry(digest_of(self.corpus.entry.name, *settings))

    def form_packs(self) -> None:
        def write(folder: Path) -> None:
            lengths, capacity = self.corpus.sequences["length"][self.sequences], self.pack_length or 0
            if self.corpus.images:
                images = self.corpus.images.first_images(self.sequences)
                units = packing_units(images, lengths, self.rows_together, capacity)
                packs = pack(np.bincount(units, lengths).astype(np.int64), capacity)[units]
            else:
                packs = pack(lengths, capacity)
            self.sequences[np.argsort(packs, kind="stable")].astype("<u4").tofile(folder / "members")
            np.concatenate([[0], np.cumsum(np.bincount(packs))]).astype("<u4").tofile(folder / "bounds")

        if self.packs_entry:
            self.packs_entry.ensure(write)

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Sequences in the order of their rows, and where each row starts among them."""
        if entry := self.packs_entry:
            return entry.array("members", "<u4"), entry.array("bounds", "<u4")
        bounds = np.zeros(len(self.examples) + 1, np.uint32)
        np.cumsum(self.corpus.rows["count"][self.examples], out=bounds[1:])
        return self.sequences, bounds

    def __len__(self) -> int:
        return len(self._layout[1]) - 1

    def lengths(self) -> np.ndarray:
        """The tokens in each row."""
        members, bounds = self._layout
        ends = np.concatenate([[0], np.cumsum(self.corpus.sequences["length"][members], dtype=np.int64)])
        return np.diff(ends[bounds])

    def first_images(self) -> np.ndarray:
        """For each row, a number above 0 that stands for its first image; 0 if it has none, or is a pack."""
        if self.corpus.images is None or self.pack_length:
            return np.zeros(len(self), np.int64)
        members, bounds = self._layout
        return self.corpus.images.first_images(members[bounds[1:] - 1])

    def members(self, row: int) -> np.ndarray:
        members, bounds = self._layout
        return members[bounds[row] : bounds[row + 1]]

    def total(self, field: str) -> int:
        """The sum of the sequences' `length` or `trained`."""
        total = int(self.corpus.sequences[field][self.sequences].sum())
        if field == "trained":
            for index in self.scored_from:
                total -= int(self.corpus.sequences["trained"][index]) - int(self.sequence(index)[1].sum())
        return total

    def sequence(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start, length = (int(self.corpus.sequences[name][index]) for name in ("start", "length"))
        trained = self.corpus.trained[start : start + length]
        if index in self.scored_from:
            trained = trained & (np.arange(length) >= self.scored_from[index])
        return self.corpus.tokens[start : start + length], trained

    def example_of(self, sequences: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.corpus.rows["first"], sequences, side="right") - 1


class Split:
    """Selections end to end. A row's id is its index here."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        self.selections = selections

    def __getstate__(self) -> dict[str, Any]:
        return {"selections": self.selections}

    @cached_property
    def starts(self) -> np.ndarray:
        """The id of each selection's first row, and then the number of rows."""
        return np.cumsum([0, *map(len, self.selections)])

    @cached_property
    def labels(self) -> np.ndarray:
        """Of labelled rows: whether each is desirable, by its id."""
        return np.concatenate([selection.labels for selection in self.selections])

    @cached_property
    def _first_sequences(self) -> np.ndarray:
        return np.cumsum([0, *(len(selection.corpus.sequences) for selection in self.selections)])

    @cached_property
    def image_store(self) -> ImageStore | None:
        """None if no row has an image."""
        return next((each.corpus.images.store for each in self.selections if each.corpus.images), None)

    @cached_property
    def first_images(self) -> np.ndarray:
        """By row: a number that is equal for rows of a section with the same first image, and 0 without one."""
        parts = (each.first_images() for each in self.selections)
        return np.concatenate([(own * len(self.selections) + which) * (own > 0) for which, own in enumerate(parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _locate(self, row: int) -> tuple[int, np.ndarray]:
        which = int(self.starts.searchsorted(row, side="right")) - 1
        return which, self.selections[which].members(row - self.starts[which])

    def length(self, row: int) -> int:
        which, members = self._locate(row)
        return int(self.selections[which].corpus.sequences["length"][members].sum())

    def row(self, row: int) -> Row:
        which, members = self._locate(row)
        first, selection = int(self._first_sequences[which]), self.selections[which]
        sequences = [TokenSequence(first + index, *selection.sequence(index)) for index in members.tolist()]
        if table := selection.corpus.images:
            sequences = [each._replace(images=table.image_spans(each.id - first)) for each in sequences]
        return Row(row, sequences, divisible=not (selection.pack_length or selection.corpus.has_pairs))

    def prompt(self, row: int) -> dict[str, Any]:
        """Of a row that is a prompt: what `PromptRecords` holds."""
        which, (sequence,) = self._locate(row)
        return self.selections[which].corpus.prompts[int(sequence)]

    def describe(self, rows: Sequence[int], most: int = 32) -> str:
        located = [self._locate(row) for row in rows]
        described = []
        for which, selection in enumerate(self.selections):
            if members := [members for owner, members in located if owner == which]:
                places = selection.corpus.places(selection.example_of(np.concatenate(members)))
                described.append(describe_places(sorted(set(places)), selection.corpus.files, most=most))
        return "; ".join(described)

    def fingerprint(self, dated: bool) -> str:
        """A hash of the tokens and masks, in order.

        A template that prints today's date would make the same rows look new tomorrow, so with `dated` the hash is of
        what they were made from.
        """
        digest = xxhash.xxh3_128()
        for selection in self.selections:
            if dated:
                digest.update(digest_of(selection.corpus.inputs_digest, selection.low, selection.high).encode())
            else:
                digest.update(selection.corpus.sequences["digest"][selection.sequences].data)
            if selection.corpus.has_labels:
                digest.update(selection.labels.data)
            if dated and selection.exceptions:
                digest.update(digest_of(selection.exceptions).encode())
            if selection.scored_from:
                digest.update(digest_of(selection.scored_from).encode())
            digest.update(digest_of(len(selection), float(selection.weight), selection.pack_length).encode())
        return digest.hexdigest()
