"""Gives a model its pictures' pixels or features. Threads decode the coming ones while the model works."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from typing import Any

from torch import Tensor

from tuner.core.images import FrozenEncoder, Picture, Pixels
from tuner.core.terminal import printable
from tuner.data.images.feature_cache import FeatureCache
from tuner.data.images.image_file import ImageFile
from tuner.data.images.processor import ImageProcessor
from tuner.data.notes import RowError
from tuner.data.token_cache import digest_of
from tuner.errors import RunError

DECODING_THREADS = min(8, os.cpu_count() or 1)
_PICTURES_AHEAD = 2 * DECODING_THREADS
_DECODING_VERSION = 1  # raise it when decoding.py gives other pixels, so that no older features are used


@dataclass(frozen=True)
class StoredPicture(Picture):
    file: ImageFile = field(compare=False, kw_only=True)


class ImageStore:
    """A `PictureStore`. It holds a few pictures at a time, however many the run has."""

    def __init__(self, processor: ImageProcessor, cache_gib: float) -> None:
        self.processor, self._cache_gib = processor, cache_gib
        self._cache = FeatureCache(cache_gib)
        self._coming: dict[Picture, None] = {}  # in order
        self._started: dict[Picture, tuple[str | None, Future[Pixels | Tensor]]] = {}
        self._has_been_asked = False  # later pipeline stages never are, and so decode nothing
        self._encoder_key: str | None = None  # of the last request. None: it was for pixels

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageStore, (self.processor, self._cache_gib)

    def picture(self, file: ImageFile, grid: tuple[int, int] | None) -> Picture:
        return StoredPicture(file.digest, self, grid, file=file)

    def expect(self, pictures: Iterable[Picture]) -> None:
        """Say which pictures will be asked for next, in order. It replaces what was said before."""
        self._coming = dict.fromkeys(pictures)
        self._read_ahead()

    def pixels(self, picture: Picture) -> Pixels:
        found = self._take(picture, None)
        assert not isinstance(found, Tensor)
        return found

    def features(self, picture: Picture, encoder: FrozenEncoder) -> Tensor:
        found = self._take(picture, encoder.key)
        if isinstance(found, Tensor):
            return found
        # Another rank or run may have stored them since the image was decoded.
        key = self._key(picture, encoder.key)
        features = self._cache.get(key)
        if features is None:
            self._cache.put(key, features := encoder.encode(found))
        return features

    def _take(self, picture: Picture, encoder_key: str | None) -> Pixels | Tensor:
        self.processor.check()  # its imports belong in this thread
        self._has_been_asked, self._encoder_key = True, encoder_key
        started = self._started.pop(picture, None)
        while picture in self._coming:  # those before it were another rank's
            del self._coming[next(iter(self._coming))]
        self._read_ahead()
        try:
            return started[1].result() if started and started[0] == encoder_key else self._load(picture, encoder_key)
        except RowError as error:
            raise RunError(printable(f"{error}\nPut it back as it was, then run the same command again.")) from None

    def _read_ahead(self) -> None:
        wanted = list(islice(self._coming, _PICTURES_AHEAD if self._has_been_asked else 0))
        for picture in self._started.keys() - wanted:
            self._started.pop(picture)[1].cancel()
        for picture in wanted:
            if picture not in self._started:
                key = self._encoder_key
                self._started[picture] = key, self._threads.submit(self._load, picture, key)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(DECODING_THREADS, "tune-images")

    def _load(self, picture: Picture, encoder_key: str | None) -> Pixels | Tensor:
        """The features, if the cache has them; else the pixels."""
        assert isinstance(picture, StoredPicture)
        features = None if encoder_key is None else self._cache.get(self._key(picture, encoder_key))
        return self.processor.pixels(picture.file) if features is None else features

    def _key(self, picture: Picture, encoder_key: str) -> str:
        return digest_of(picture.digest, encoder_key, self._pixels_digest)

    @cached_property
    def _pixels_digest(self) -> str:
        return digest_of(self.processor.digest, _DECODING_VERSION, version("pillow"), version("transformers"))
