"""An image that is not yet decoded: where its bytes are, and their hash."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from tuner.data.notes import RowError

MAX_BYTES = 256 << 20
MAX_PIXELS = 80_000_000
MAX_IMAGES = 256  # in a row
# In a message's text, an image stands as its hash between two noncharacters. So whatever hashes the text of a row,
# to tell it from others, sees its images too.
MARK = re.compile("\ufdd0[0-9a-f]{32}\ufdd1")


@dataclass(frozen=True, repr=False)
class ImageFile:
    """Two are equal if their bytes are."""

    digest: str
    name: str = field(compare=False)  # for messages
    source: bytes | Path = field(compare=False)
    extent: tuple[int, int] | None = field(default=None, compare=False)  # its start and size, within a larger file
    named: tuple[int, str] | None = field(default=None, compare=False)  # the data file's index, and the path there

    @staticmethod
    def of_bytes(content: bytes, name: str) -> "ImageFile":
        check_bytes(len(content), name)
        return ImageFile(xxhash.xxh3_128_hexdigest(content), name, content)

    def __repr__(self) -> str:
        return f"<image {self.digest}>"

    @property
    def mark(self) -> str:
        return f"\ufdd0{self.digest}\ufdd1"

    @property
    def number(self) -> int:
        """64 bits of its hash."""
        return int(self.digest[:16], 16)

    def read(self) -> bytes:
        """Raises RowError if the file no longer holds what was hashed."""
        if isinstance(self.source, bytes):
            return self.source
        start, size = self.extent or (0, MAX_BYTES)
        try:
            with self.source.open("rb") as file:
                file.seek(start)
                content = file.read(min(size, self.source.stat().st_size))
        except OSError as error:
            raise RowError(f"The image {self.name} can no longer be read: {error.strerror}.") from None
        if xxhash.xxh3_128_hexdigest(content) != self.digest:
            raise RowError(f"The image {self.name} has changed since the rows were read.")
        return content


def check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise RowError(f"The image {name} has more than {MAX_BYTES >> 20} MiB, the most that is read. Scale it down.")
