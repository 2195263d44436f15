"""logs/metrics.jsonl: a line a step."""

import json
import math
import re
import resource
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tuner.core import atomic_files

Line = dict[str, Any]
MEMORY_KEYS = ("peak_memory_gib", "peak_reserved_gib", "allocator_retries")  # a line has the highest rank's of each


class History:
    """The lines of every step so far, earlier launches' included. Only rank 0 writes them."""

    def __init__(self, path: Path, earlier: bytes) -> None:
        self.path = path
        self.text = bytearray(earlier)
        self.lines: list[Line] = [json.loads(line) for line in earlier.splitlines()]

    def append(self, line: Line) -> None:
        text = json.dumps(line).encode() + b"\n"
        with atomic_files.writing(self.path), self.path.open("ab") as file:
            file.write(text)
        self.text += text
        self.lines.append(line)

    def add_to_last_line(self, values: Line) -> None:
        self.lines[-1] |= values
        del self.text[self.text.rfind(b"\n", 0, -1) + 1 :]
        self.text += json.dumps(self.lines[-1]).encode() + b"\n"
        with atomic_files.writing(self.path):
            atomic_files.replace_file(self.path, bytes(self.text))

    def series(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.lines if line.get(key) is not None}


def finite(values: Mapping[str, Any]) -> Line:
    """JSON has no NaN or infinity, so they become null."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}


def memory_metrics(device: torch.device) -> Line:
    """This rank's, since the launch. On a GPU, much reserved memory or any retries show that memory is fragmented."""
    metrics: Line = {"peak_memory_gib": peak_memory_gib(device)}
    if device.type == "cuda":
        metrics["peak_reserved_gib"] = torch.cuda.max_memory_reserved(device) / 2**30
        metrics["allocator_retries"] = torch.cuda.memory_stats(device).get("num_alloc_retries", 0)
    return metrics


def peak_memory_gib(device: torch.device) -> float:
    """The most that this process has held: tensors on a GPU, resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    if sys.platform == "linux":  # where getrusage also counts the process that started this one
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
