"""`make test` runs every test, some on a sample of their cases. `make test-all` sets TEST_ALL to run the rest."""

import os

ALL = bool(os.environ.get("TEST_ALL"))


def more(*cases):
    """Cases that only repeat a check on another model, layout or signal."""
    return cases if ALL else ()
