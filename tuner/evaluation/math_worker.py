"""The process in which math-verify compares expressions. It reads a pair a line, and writes `true` or `false`.

It is run by its path, and imports nothing of tune's.
"""

import json
import logging
import sys
from typing import Any

_RELATIVE_ERROR = 1e-5


def main() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()  # a comparison that runs out of time is a wrong answer, and no more
    for line in sys.stdin:
        expected, given = (parse(f"$${each}$$", [LatexExtractionConfig()]) for each in json.loads(line))
        print(json.dumps(bool(verify(expected, given) and _same_magnitude(expected[0], given[0]))), flush=True)


def _same_magnitude(first: Any, second: Any) -> bool:
    """math-verify rounds to six decimal places, which makes all very small numbers equal."""
    try:
        a, b = complex(first), complex(second)
    except (TypeError, ValueError, OverflowError):  # not numbers
        return True
    return a == b or max(abs(a), abs(b)) > 1e-3 or abs(a - b) <= _RELATIVE_ERROR * abs(a)


if __name__ == "__main__":
    main()
