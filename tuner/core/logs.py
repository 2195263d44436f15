"""Keeping log messages from the user for a while."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def muted(level: int) -> Iterator[None]:
    """Drops every logger's messages up to `level`, in all threads. What the program had disabled stays disabled."""
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)
