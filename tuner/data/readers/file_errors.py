"""The fault of a whole file, as `RowError` is that of one row."""


class UnreadableFile(Exception):
    """The next row cannot be found or trusted, so that skipping is no cure."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
