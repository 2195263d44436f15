"""What is kept of a peer between runs of the benchmark: its compiled code, and the settings that won its sweeps."""

import hashlib
import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tuner.data.token_cache import cache_folder

_SCRIPTS = {"TRL": "trl_trainers.py", "torchtune": "torchtune_recipes.py"}
_PACKAGES = {"TRL": ["torch", "transformers", "trl", "peft"], "torchtune": ["torch", "torchtune"]}
_PRINT_VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"


@dataclass(frozen=True)
class Peer:
    name: str
    python: str

    @property
    def script(self) -> Path:
        return Path(__file__).resolve().parent / "peers" / _SCRIPTS[self.name]

    @cached_property
    def folder(self) -> Path:
        """One for each processor and set of versions, since another of either may have other best settings."""
        versions = subprocess.check_output([self.python, "-c", _PRINT_VERSIONS, *_PACKAGES[self.name]], text=True)
        key = hashlib.sha256(f"{_processor()} {versions}".encode()).hexdigest()[:12]
        folder = cache_folder().parent / "benchmarks" / f"{self.name}-{key}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def best_setting(self, key: str, sweep: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `sweep` found for this key, now or in an earlier run."""
        file = self.folder / "settings.json"
        kept = json.loads(file.read_text()) if file.exists() else {}
        if key not in kept:
            kept[key] = sweep()
            file.write_text(json.dumps(kept, indent=1) + "\n")
        return kept[key]


def _processor() -> list[str]:
    """A virtual machine's name for it may be only `AMD EPYC`, so the family and model count too."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return [line for line in first.splitlines() if line.startswith(("cpu family", "model", "CPU part"))]
