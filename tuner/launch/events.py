"""How a job that a Python call started reports to its caller: as marked lines on standard error."""

import json
import os
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from tuner.launch.exit_status import ExitStatus, Kind

CALLER_FOLDER = "TUNE_CALLER_FOLDER"  # the variable that names the folder of the call's request and result
_MARK = "\x1e"  # ASCII's record separator


class Message(NamedTuple):
    level: int
    text: str
    progress: tuple[int, int, str] | None = None  # the step, the last step, and the text for beside a bar


def caller_folder() -> Path | None:
    """None in a job that a command started."""
    return Path(os.environ[CALLER_FOLDER]) if CALLER_FOLDER in os.environ else None


def line_for(event: Message | ExitStatus) -> str:
    fields = {"ending": astuple(event)} if isinstance(event, ExitStatus) else {"message": event}
    return _MARK + json.dumps(fields)


def parse(line: str) -> tuple[str, Message | ExitStatus | None]:
    """The line's plain text, and its event."""
    plain, mark, encoded = line.rpartition(_MARK)
    try:
        match json.loads(encoded) if mark else None:
            case {"ending": [kind, *fields]}:
                return plain, ExitStatus(Kind(kind), *fields)
            case {"message": fields}:
                return plain, Message(*fields)
    except ValueError:  # another rank has written into the middle of it
        pass
    return line, None
