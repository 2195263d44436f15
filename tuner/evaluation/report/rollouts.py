"""The best and the worst of the completions that a run on rewards logged."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

Rollout = dict[str, Any]
_SHOWN = 3  # of each kind


def read_rollouts(path: Path, problems: list[str]) -> dict[str, list[Rollout]]:
    """Of equal rewards, the latest steps' are shown. The file may be large, so it is read a line at a time."""
    best: list[Rollout] = []
    worst: list[Rollout] = []
    damaged = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                rollout = _checked(json.loads(line))
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                damaged = damaged or number
                continue
            best = _top([rollout, *best], lambda each: each["reward"] or 0.0)
            worst = _top([rollout, *worst], lambda each: -(each["reward"] or 0.0))
    if damaged:
        problems.append(f"{path.name} is damaged at line {damaged}.")
    if best and best[0]["reward"] is None:  # a teacher alone trained it
        return {"latest": best}
    return {"best": best, "worst": [each for each in worst if each not in best]} if best else {}


def _top(rollouts: list[Rollout], value: Callable[[Rollout], float]) -> list[Rollout]:
    """One of each prompt, since a group's completions are often alike."""
    ranked = sorted(rollouts, key=lambda each: (each["reward"] is not None, value(each), each["step"]), reverse=True)
    first_of_row: dict[int, Rollout] = {}
    for each in ranked:
        first_of_row.setdefault(each["row"], each)
    return list(first_of_row.values())[:_SHOWN]


def _checked(line: dict[str, Any]) -> Rollout:
    return {
        "step": int(line["step"]),
        "row": int(line["row"]),
        "reward": _finite(line["reward"]),
        "rewards": {name: _finite(value) for name, value in line.get("rewards", {}).items()},
        "cut_off": bool(line.get("cut_off")),
        "prompt": _turns(line.get("prompt", []), "user"),
        "completion": _turns(line.get("messages") or line["completion"], "assistant"),
    }


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _turns(value: Any, role: str) -> list[dict[str, str]]:
    """Text is one turn of `role`."""
    messages = [{"role": role, "content": value}] if isinstance(value, str) else value
    return [{"role": str(message["role"]), "content": _text_of(message)} for message in messages]


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", f"[{part['type']}]") for part in content)
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    written = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    return "\n".join(str(part) for part in [message.get("reasoning_content"), content, *written] if part)
