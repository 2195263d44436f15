"""Using libraries that are noisy, or whose next release may move what we use."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from tuner.core.logs import muted
from tuner.errors import UserError

TESTED = {"torch": "2.13.0", "torchao": "0.18.0"}  # as in constraints.txt
_QUIETING = threading.RLock()  # or a second thread would take the silence for the level to restore


@contextmanager
def quiet_torchao() -> Iterator[None]:
    """On import, torchao warns on every rank about CUDA extensions that nothing here uses."""
    with _QUIETING, muted(logging.WARNING):
        yield


@contextmanager
def unstable_api(feature: str, library: str, instead: str) -> Iterator[None]:
    """Around the first use of a library's private or prototype names, so that only `feature` fails if they are gone."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise UserError(
            f"{feature} does not work with {library} {version(library)}: {error}\n"
            f"Install {library}=={TESTED[library]}, or {instead}."
        ) from error
