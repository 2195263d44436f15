"""How large a config may be. docs/limits.md states the same numbers."""

from dataclasses import dataclass

from tuner.errors import UserError

MAX_FILE_BYTES = 2**20
MAX_CHARACTERS = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 32
MAX_REFERENCES = 1_000
MAX_REFERENCE_CHAIN = 16
MAX_EXTENDS = 16


@dataclass
class Size:
    """A running count of what a config holds. Adding to it past a limit is refused."""

    values: int = 0
    characters: int = 0
    references: int = 0

    def add(self, other: "Size", where: str) -> None:
        self.values += other.values
        self.characters += other.characters
        self.references += other.references
        for count, limit, unit in [
            (self.values, MAX_VALUES, "values"),
            (self.characters, MAX_CHARACTERS, "characters"),
            (self.references, MAX_REFERENCES, "${...} references"),
        ]:
            if count > limit:
                raise UserError(
                    f"The config passes the limit of {limit:,} {unit} ({where}).\n"
                    "An alias or a ${...} counts as all that it stands for. Use fewer, or keep data in its own file."
                )


def check_depth(depth: int, where: str) -> None:
    if depth > MAX_DEPTH:
        raise UserError(
            f"The config passes the limit of {MAX_DEPTH} levels of nesting ({where}).\n"
            "Flatten it, and check that no alias stands inside the section that it names."
        )
