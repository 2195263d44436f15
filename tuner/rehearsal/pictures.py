"""Pictures for a rehearsal, which reads none of the user's: whether a job has any, and rows that are given some."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tuner.config import Config
from tuner.core.batch import Row, TokenSequence
from tuner.core.images import FrozenEncoder, ImageSpan, Picture, Pixels, VisionSpec
from tuner.data import Data
from tuner.models.vision.stand_ins import TOKENS_A_SIDE, random_pixels
from tuner.transforms.lora_targets import names_vision

SpansFor = Callable[[Row, TokenSequence], Sequence[ImageSpan]]


def implies_images(cfg: Config) -> bool:
    """Whether the config has a setting that only images need. Otherwise only `--images` can say that there are any."""
    targets = cfg.lora.targets if cfg.lora else ()
    return cfg.vision.train != "none" or bool(cfg.vision.processor) or any(map(names_vision, targets))


def with_pictures(data: Data, spans_for: SpansFor) -> Data:
    """The same rows, with placeholders written over the tokens in those spans."""
    assert data.architecture.vision
    token = data.architecture.vision.image_token_id
    splits: dict[str, Any] = {name: _PicturedSplit(split, spans_for, token) for name, split in data.splits.items()}
    return replace(data, splits=splits, has_images=True)


class _PicturedSplit:
    def __init__(self, split: Any, spans_for: SpansFor, image_token_id: int) -> None:
        self._split, self._spans_for, self._image_token_id = split, spans_for, image_token_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._split, name)

    def __len__(self) -> int:
        return len(self._split)

    def row(self, number: int) -> Row:
        row, sequences = self._split.row(number), []
        for sequence in row.sequences:
            spans, tokens = self._spans_for(row, sequence), sequence.tokens.copy()
            for span in spans:
                tokens[span.start : span.stop] = self._image_token_id
            sequences.append(sequence._replace(tokens=tokens, images=spans))
        return row._replace(sequences=sequences)


@dataclass(frozen=True)
class RandomPictures:
    """A `PictureStore` for the small tower of `tune verify`. It keeps nothing."""

    spec: VisionSpec

    def spans_for(self, row: Row, sequence: TokenSequence) -> list[ImageSpan]:
        """Over the header of the first message. Some rows have the same picture, and every fourth has none."""
        picture = Picture(str(row.id % 3), self, (TOKENS_A_SIDE, TOKENS_A_SIDE))
        return [ImageSpan(picture, 1, 1 + TOKENS_A_SIDE**2)] if row.id % 4 else []

    def expect(self, pictures: Iterable[Picture]) -> None:
        pass

    def pixels(self, picture: Picture) -> Pixels:
        return random_pixels(self.spec, int(picture.digest))

    def features(self, picture: Picture, encoder: FrozenEncoder) -> Tensor:
        return encoder.encode(self.pixels(picture))
