"""The file of results, and the table of docs/performance.md that is made from it."""

import json
import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks import harness

ROOT = Path(__file__).resolve().parents[2]
RECORDED, PAGE = ROOT / "docs" / "gpu.json", ROOT / "docs" / "performance.md"
_TABLE = re.compile(r"(?<=<!-- gpu -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
Row = dict[str, Any]


class Machine(NamedTuple):
    name: str
    gpus: int
    gib: float  # of one GPU
    software: str


@dataclass(frozen=True)
class Finding:
    summary: str
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    case: str
    status: Literal["passed", "failed", "out of time", "skipped"]
    summary: str
    seconds: float = 0
    figures: dict[str, float] = field(default_factory=dict)


class Report:
    """Written again after each case, so that a run which is cut off leaves what it has."""

    def __init__(self, path: Path, machine: Machine) -> None:
        self.rows: list[Row] = []
        self._path = path
        self._where = {"device": machine.name, "gpus": machine.gpus, "software": machine.software, "code": _code()}

    @property
    def passed(self) -> bool:
        statuses = {row["status"] for row in self.rows}
        return statuses - {"skipped"} == {"passed"}

    def add(self, outcome: Outcome) -> None:
        print(f"{outcome.case}: {outcome.status} in {outcome.seconds:.0f} s. {outcome.summary}", flush=True)
        self.rows = sorted([*self.rows, asdict(outcome) | self._where], key=lambda row: row["case"])
        _write(self._path, self.rows)


def table(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        device = f"{row['gpus']} x {row['device']}" if row["gpus"] else row["device"]
        summary = row["summary"].replace("|", "\\|")
        return [row["case"], row["status"], summary, f"{device}, {row['software']}", row["code"]]

    return harness.table(["case", "result", "what was found", "machine", "code"], [cells(row) for row in rows])


def record(path: Path, recorded: Path = RECORDED, page: Path = PAGE) -> None:
    """Each case that ran to an end replaces its earlier row."""
    try:
        new = [row for row in json.loads(path.read_text()) if row["status"] in ("passed", "failed")]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} is not the results.json of a run: {error}") from None
    if not all(row["gpus"] for row in new):
        raise SystemExit(f"{path} is from the CPU mode, and the table says what has run on a GPU.")
    rows = list({row["case"]: row for row in [*json.loads(recorded.read_text()), *new]}.values())
    _write(recorded, rows)
    page.write_text(_TABLE.sub(lambda _: table(rows), page.read_text()))


def _write(path: Path, rows: Sequence[Row]) -> None:
    path.write_text(json.dumps(rows, indent=1) + "\n")


def _code() -> str:
    """The commit, or the date for a copy of the files that has no history."""
    try:
        return subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return time.strftime("%Y-%m-%d")
