"""What a config took from the environment. Such a value may be a secret, so files hold its reference in its place."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

KeyPath = tuple[str | int, ...]

REFERENCE = "${oc.env:%s}"
_SHORTEST = 4  # a shorter value turns up in other text by chance


@dataclass(frozen=True)
class Reference:
    text: str  # such as `sql://me:${oc.env:DB_PASS}@host`
    value: Any = field(repr=False)  # what it gave


@dataclass(frozen=True)
class Environment:
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The value of each variable that was read, by its name."""
    references: Mapping[KeyPath, Reference] = field(default_factory=dict)
    """The keys whose values depend on those variables."""

    def conceal(self, text: str, form: str = REFERENCE) -> str:
        """Text that no key holds, such as a message or a file's path, with a reference for each variable's value."""
        names = {spelling: name for name, value in self.variables.items() for spelling in _spellings(value)}
        if not names:
            return text
        longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(longest_first, lambda match: form % names[match[0]], text)


def reveal(text: str, form: str = REFERENCE) -> str:
    """The reverse of `Environment.conceal`. The reference to a variable that is no longer set stays."""
    pattern = r"(\w+)".join(map(re.escape, form.split("%s")))
    return re.sub(pattern, lambda match: os.environ.get(match[1], match[0]), text)


def _spellings(text: str) -> list[str]:
    """A path is often printed in its normal form, and text within quotes has escapes."""
    as_path = os.path.normpath(os.path.expanduser(text))  # noqa: PTH111 (Path raises on an unknown user)
    return [each for each in (text, as_path, repr(text)[1:-1]) if len(each) >= _SHORTEST]
