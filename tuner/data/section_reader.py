"""A section's examples and their hashes, for the jobs that need no tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tuner.data.held_out import ROW_IMAGE, RowHashes
from tuner.data.notes import SKIPPED, Notes, Place, RowError, counted, describe_places, in_section
from tuner.data.readers.examples import Example, ExampleReader
from tuner.data.readers.identity import IDENTITY_FIELDS, TURN
from tuner.data.readers.image_rows import ImageRows, images_of
from tuner.data.readers.labels import LabelledReader
from tuner.data.readers.pairs import Pair, PairReader
from tuner.data.readers.prompts import PromptReader
from tuner.data.readers.sources import Section, open_rows
from tuner.errors import UserError

_ROW = np.dtype([("file", "<u4"), ("line", "<u4"), *IDENTITY_FIELDS])
_READERS: dict[str, Any] = {
    "single": ExampleReader,
    "pair": PairReader,
    "labelled": LabelledReader,
    "prompt": PromptReader,
}


class SectionReader:
    """It reads once."""

    def __init__(self, section: Section, group_by: str | None, has_tower: bool = False) -> None:
        """`has_tower` says whether the model takes images. They are hashed here, but not decoded."""
        self.section, self.source, self.notes = section, open_rows(section), Notes()
        images = ImageRows.of_files(section.keys, self.source.files) if has_tower else None
        self._reader = _READERS[section.row_kind](section.keys, group_by, Notes(), images=images)

    def examples(self) -> Iterator[tuple[Place, Any, Example | Pair]]:
        """Each row that is not broken: its place, its columns, and what they mean."""
        keys, read = self.section.keys, 0
        records = self.source.read(self.notes)
        for place, row in self._reader.unpaired(records) if self.section.row_kind == "labelled" else records:
            read += 1
            try:
                example = self._reader.read(place, row)
            except RowError as error:
                if keys.on_error != "skip":
                    message = f"{describe_places([place], self.source.files)}: {error}"
                    raise UserError(in_section(message, self.section.key)) from None
                self.notes.add(SKIPPED, place, str(error))
            else:
                yield place, row, example
        if (skipped := self.notes.count(SKIPPED)) > keys.max_skipped * read:
            raise UserError(
                f"{self.section.describe('max_skipped')}, but {skipped:,} of the {counted(read, 'row')} are broken."
                "\nFix them, or raise that share. `tune data` lists them."
            )

    def hashes(self) -> tuple[RowHashes, np.ndarray]:
        """Of the examples that have something to train; and their numbers among all that `examples` gives."""
        rows: list[tuple[int, ...]] = []
        turns: list[tuple[int, ...]] = []
        images: list[tuple[int, int]] = []
        numbers = []
        for number, (place, _, example) in enumerate(self.examples()):
            sides = example.sides if isinstance(example, Pair) else [example]
            if all(side.has_target for side in sides):
                turns += [(len(rows), *turn) for turn in example.turns]
                images += [(len(rows), image.number) for image in images_of(example)]
                rows.append((*place, *example.identity))
                numbers.append(number)
        hashes = RowHashes(np.array(rows, _ROW), np.array(turns, TURN), self.source.hashes, np.array(images, ROW_IMAGE))
        return hashes, np.array(numbers, int)
