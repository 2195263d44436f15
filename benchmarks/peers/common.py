"""What the peers' scripts share. It imports nothing of tune's, since torchtune has an environment of its own."""

import argparse
import json
import os
from pathlib import Path

LR = 2e-5
LORA_RANK = 8
GRPO_LR = 1e-6
GROUP_SIZE = 8
NEW_TOKENS = 128


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows-per-step", type=int, required=True)
    parser.add_argument("--at-a-time", type=int, default=1)
    parser.add_argument("--system-prompt")
    for flag in ("--compile", "--lora", "--checkpointing"):
        parser.add_argument(flag, action="store_true")
    return parser


def variety(completion_ids: list[list[int]], **_: object) -> list[float]:
    """GRPO's reward: the share of a completion's tokens that are not repeats. It differs within every group."""
    return [len(set(tokens)) / len(tokens) for tokens in completion_ids]


def end_step(out: Path, **figures: float) -> None:
    if int(os.environ.get("RANK", 0)) == 0:
        (out / "logs").mkdir(parents=True, exist_ok=True)
        with (out / "logs" / "metrics.jsonl").open("a") as file:
            print(json.dumps(figures), file=file)
