"""A declared place where `tune plan`, `tune verify` or `--smoke` supplies its own part in place of the usual one.

Users' recipes call the library directly and pass nothing on, so a rehearsal cannot hand its parts over as arguments.
docs/reference/design.md lists the seams.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Seam(Generic[T]):
    """It holds for the whole process, since autograd's threads must see the same part."""

    def __init__(self, usual: T) -> None:
        self.current = usual

    @contextmanager
    def supplied(self, part: T) -> Iterator[None]:
        before, self.current = self.current, part
        try:
            yield
        finally:
            self.current = before


def combined(first: type[T], second: type[T]) -> type[T]:
    """A class with the methods of both, where `super()` in `first` reaches `second`.

    With it, a recipe's own subclass of a class that a rehearsal replaces is rehearsed too.
    """
    if issubclass(first, second):
        return first
    if issubclass(second, first):
        return second
    return type(first.__name__, (first, second), {})
