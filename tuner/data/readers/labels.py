"""KTO's rows: one answer, and a label that says whether it is desirable."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from tuner.config.schema.data import LABEL, SIDES, RowsConfig
from tuner.data.notes import Notes, Place, RowError, excerpt
from tuner.data.readers import limits
from tuner.data.readers.columns import NAMES, among, find_column, listed, pasted, plain_name
from tuner.data.readers.examples import Example, ExampleReader
from tuner.data.readers.identity import prompt_and_turns
from tuner.data.readers.image_rows import ImageRows
from tuner.data.readers.pairs import PairReader
from tuner.data.readers.values import as_text
from tuner.errors import did_you_mean

# Looked for only where no column is called label.
_OTHER_COLUMNS = (
    *("labels", "ktotag", "desirable", "isdesirable", "correct", "iscorrect"),
    *("thumbs", "thumbsup", "feedback", "vote", "liked", "rating"),
)
# Each word for a desirable answer, with its opposite. The last rows are how spreadsheets in other languages show them.
_OPPOSITES = {
    **{"true": "false", "t": "f", "yes": "no", "y": "n", "good": "bad", "positive": "negative", "pos": "neg"},
    **{"up": "down", "thumbsup": "thumbsdown", "thumbup": "thumbdown", "upvote": "downvote"},
    **{"like": "dislike", "liked": "disliked", "helpful": "unhelpful", "desirable": "undesirable"},
    **{"chosen": "rejected", "accepted": "rejected", "approved": "rejected", "accept": "reject"},
    **{"correct": "incorrect", "right": "wrong", "pass": "fail"},
    **{"wahr": "falsch", "vrai": "faux", "verdadero": "falso", "verdadeiro": "falso", "vero": "falso"},
}
_WORDS = dict.fromkeys(_OPPOSITES, True) | dict.fromkeys(_OPPOSITES.values(), False)
_THUMBS = {"\N{THUMBS UP SIGN}": True, "\N{THUMBS DOWN SIGN}": False}
_THUMB_STYLES = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]")  # skin tones, and the selector of the coloured form
_NUMBER = re.compile(r"([+-]?[01])(?:[.,]0+)?")


class _PairSide(dict[str, Any]):
    """A preference pair's row, of which one answer is to be read."""

    desirable: bool


class LabelledReader:
    def __init__(self, keys: RowsConfig, group_by: str | None, notes: Notes, images: ImageRows | None = None) -> None:
        self._keys = keys
        self._examples = ExampleReader(keys, group_by, notes, reads_answers=False, images=images)
        self._pairs = PairReader(keys, group_by, notes, images)
        self._label_column = lru_cache(1000)(self._find_label_column)
        self._is_pair = lru_cache(1000)(self._names_a_pair)
        self._undesirable_number: int | None = None  # 0 or -1, whichever came first

    def unpaired(self, records: Iterable[tuple[Place, Any]]) -> Iterator[tuple[Place, Any]]:
        """The rows to `read`. A preference pair comes twice: for its chosen answer, then for its rejected one."""
        for place, row in records:
            if not (isinstance(row, dict) and self._is_pair(tuple(row))):
                yield place, row
                continue
            for desirable in (True, False):
                side = _PairSide(row)
                side.desirable = desirable
                yield place, side

    def read(self, place: Place, row: Any) -> Example:
        if isinstance(row, RowError):
            raise row
        if isinstance(row, _PairSide):
            return self._side_of_pair(place, row)
        if not isinstance(row, dict):
            raise RowError(f"The row is {excerpt(row)}, not an object with a prompt, a completion and a label.")
        column = self._label_column(tuple(row))
        desirable = self._is_desirable(row[column], column)
        example = self._examples.read(place, {name: value for name, value in row.items() if name != column})
        if example.text is not None or not example.messages:
            raise RowError(
                f"KTO needs a prompt and its answer, or messages, and the columns are {listed(tuple(row))}. "
                f"Say which they are: {pasted({'prompt': 'YOUR_COLUMN', 'completion': 'YOUR_COLUMN'})}"
            )
        if example.shape.family == "messages":  # its label judges what follows the user's last message
            asked = max((index for index, turn in enumerate(example.messages) if turn["role"] == "user"), default=0)
            for turn in example.messages[:asked]:
                if turn["role"] == "assistant":
                    turn["weight"] = 0
        shape = example.shape._replace(
            columns={**example.shape.columns, LABEL: column},
            description=f"{example.shape.description}, labelled by {excerpt(column, 40)}",
        )
        return _with_label(example._replace(shape=shape), desirable)

    def _side_of_pair(self, place: Place, row: _PairSide) -> Example:
        pair = self._pairs.read(place, row)
        side = pair.sides[0 if row.desirable else 1]
        shape = pair.shape._replace(description=f"{pair.shape.description}, with a row for each answer")
        identity = side.identity._replace(group=pair.identity.group)
        return _with_label(side._replace(shape=shape, identity=identity), row.desirable)

    def _names_a_pair(self, names: tuple[str, ...]) -> bool:
        keys = self._keys
        if keys.format or keys.column_map.keys() - {"prompt", "input", "system", "history", "tools"}:
            return keys.format == "preference" or bool(keys.column_map.keys() & SIDES)
        plain = {plain_name(name) for name in among(keys.columns, names)}
        return all(plain.intersection(NAMES[side]) for side in SIDES)

    def _find_label_column(self, names: tuple[str, ...]) -> str:
        if len(names) > limits.MAX_COLUMNS:
            raise limits.too_wide()
        mapped = self._keys.column_map
        if LABEL in mapped:
            if column := find_column(mapped[LABEL], names):
                return column
            hint = did_you_mean(mapped[LABEL], map(str, names))
            raise RowError(f"KEY.column_map names the column {mapped[LABEL]!r}, but the row has {listed(names)}.{hint}")
        free = [name for name in among(self._keys.columns, names) if not find_column(name, mapped.values())]
        if column := find_column(LABEL, free):
            return column
        found = [name for name in free if plain_name(name) in _OTHER_COLUMNS]
        if len(found) > 1:
            choice = pasted({**mapped, LABEL: found[0]})
            raise RowError(f"Both {found[0]!r} and {found[1]!r} could be the label. Choose with {choice}")
        if not found:
            raise RowError(
                f"KTO needs a label in each row, true for a desirable answer and false for another, and the columns "
                f"are {listed(names)}. If one of them is that, say which: {pasted({**mapped, LABEL: 'YOUR_COLUMN'})}"
            )
        return found[0]

    def _is_desirable(self, value: Any, column: str) -> bool:
        text = as_text(value).strip()  # a class is known by its name, since its number may be either way round
        if not text:
            raise RowError(f"The column {column!r} is empty, so the answer has no label.")
        if number := _NUMBER.fullmatch(text.replace("\N{MINUS SIGN}", "-")):
            return self._from_number(int(number[1]), column)
        if (thumb := _THUMB_STYLES.sub("", text)) in _THUMBS:
            return _THUMBS[thumb]
        if (word := re.sub(r"[\s_-]+", "", text.casefold())) in _WORDS:
            return _WORDS[word]
        raise RowError(
            f"The column {column!r} is {excerpt(text)}, but a label must say whether the answer is desirable: true or "
            "false, 1 or 0, yes or no, good or bad, up or down. Turn ratings or other words into those with "
            "KEY.transform."
        )

    def _from_number(self, number: int, column: str) -> bool:
        if number == 1:
            return True
        if self._undesirable_number not in (None, number):
            raise RowError(
                f"The column {column!r} has both 0 and -1, so 0 may mean that nobody rated the answer. "
                "Use one of them for every undesirable answer, and remove the rows without a rating."
            )
        self._undesirable_number = number
        return False


def _with_label(example: Example, desirable: bool) -> Example:
    """Its hashes are taken again, now that the prompt's own answers are not trained."""
    prompt, turns = prompt_and_turns(example.messages, example.tools)
    return example._replace(identity=example.identity._replace(prompt=prompt), turns=turns, desirable=desirable)
