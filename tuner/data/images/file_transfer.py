"""Image files for the machines that lack them. Like the data files, they need only be where rank 0 is."""

import logging
import os
from pathlib import Path

import numpy as np

from tuner.core.ranks import from_all_ranks, on_rank_zero, rank, world_size
from tuner.core.terminal import printable
from tuner.data.cache_transfer import share
from tuner.data.images.image_table import DATA, ImageTable, changed_files
from tuner.data.notes import RowError
from tuner.data.token_cache import Entry, digest_of
from tuner.errors import UserError

log = logging.getLogger("tuner")


def share_image_files(table: ImageTable) -> None:
    """Collective, after the table's entry is shared. Nothing is copied where all machines see the same files."""
    if world_size() == 1:
        return
    looks = rank() > 0 and os.environ.get("LOCAL_RANK", "0") == "0"  # one rank of each other machine
    if not any(from_all_ranks(looks and changed_files(table.entry, table.folders) is not None)):
        return
    copies = Entry(digest_of("image files", table.entry.name))

    def write(folder: Path) -> None:
        log.info("Not every machine has the image files, so they are copied to each one's cache.")
        bounds = np.zeros(len(table.images) + 1, "<i8")
        with (folder / DATA).open("wb") as data:
            for index in np.flatnonzero(table.images["data_file"] >= 0).tolist():
                try:
                    bounds[index + 1] = data.write(table.file(index).read())
                except RowError as error:
                    raise UserError(printable(f"{error}\nRun the same command again.")) from None
        bounds.cumsum().tofile(folder / "bounds")

    on_rank_zero(lambda: copies.ensure(write))
    share(copies)
    table.copies = copies
