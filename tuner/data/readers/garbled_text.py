"""A check for mojibake: text that some program decoded wrongly, so that `é` became two other letters."""

import re
from contextlib import suppress
from typing import Any

from tuner.data.notes import excerpt

_CHECKED_FIRST = 200  # of a file's rows that are not ASCII; after these, one in every _CHECKED_EVERY
_CHECKED_EVERY = 97
_WINDOW = 300  # characters of a text, from its first that is not ASCII
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_LOST_LETTER = re.compile(r"\w\ufffd+\w")
# Another script in a Western code page. No language has so many accented letters and signs in a row.
_OTHER_SCRIPT = re.compile(r"[\xa1-\xff]{6,}")


class GarbledTextCheck:
    """Estimates from a sample how many of one file's rows are garbled. An ASCII row cannot be, and does not count."""

    def __init__(self, encoding: str | None) -> None:
        """`encoding` is the file's, unless that is UTF-8."""
        self._code_page = encoding if encoding and not encoding.lower().startswith("utf") else None
        self._rows = self._checked = self._garbled = 0
        # Each is a row's line, and an excerpt.
        self.first: tuple[int, str] | None = None
        self.first_in_utf8: tuple[int, str] | None = None  # whole in the file, and garbled only by the code page

    @property
    def most_are_garbled(self) -> bool:
        return 2 * self._garbled > self._checked

    def add(self, line: int, row: Any) -> None:
        if not (texts := _texts_beyond_ascii(row)):
            return
        if self._code_page and self.first_in_utf8 is None:  # quick, so no row is left out
            windows = (_window(text) for text in texts if self._was_utf8(text))
            self.first_in_utf8 = next(((line, excerpt(each)) for each in windows if _is_mojibake(each)), None)
        self._rows += 1
        if self._rows > _CHECKED_FIRST and self._rows % _CHECKED_EVERY:
            return
        stands_for = 1 if self._rows <= _CHECKED_FIRST else _CHECKED_EVERY
        self._checked += stands_for
        for text in texts:
            window = _window(text)
            if _is_mojibake(window) or self._was_utf8(text):
                self._garbled += stands_for
                self.first = self.first or (line, excerpt(window))
                return

    def _was_utf8(self, text: str) -> bool:
        """One foreign row makes a UTF-8 file pass for another encoding, which may be one that ftfy does not know."""
        if self._code_page:
            with suppress(UnicodeError):
                return not text.encode(self._code_page).decode().isascii()
        return False


def _window(text: str) -> str:
    start = _NOT_ASCII.search(text).start()  # type: ignore[union-attr]
    return text[max(0, start - 20) : start + _WINDOW]


def _is_mojibake(text: str) -> bool:
    import ftfy

    if _LOST_LETTER.search(text):
        return True
    if any(len(set(run)) > 3 for run in _OTHER_SCRIPT.findall(text)):  # fewer make a rule, or a drawn-out vowel
        return True
    # `is_bad` alone also flags rare but real spellings, which have no repair.
    return ftfy.badness.is_bad(text) and ftfy.fix_encoding(text) != text


def _texts_beyond_ascii(row: Any) -> list[str]:
    texts, pending = [], [row]
    for value in pending:
        if isinstance(value, str):
            if not value.isascii():
                texts.append(value)
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return texts
