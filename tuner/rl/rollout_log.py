"""logs/rollouts.jsonl: completions as they were sampled, with their rewards."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.core import atomic_files
from tuner.generation.prompt import PromptEncoder
from tuner.rl.rewards import Scored
from tuner.rl.rollout import Episode
from tuner.run.output.run_folder import RunFolder


def lines_of(
    step: int,
    episodes: Sequence[Episode],
    scored: Scored,
    advantages: Sequence[float],
    most: int | str,
    encoder: PromptEncoder,
) -> list[dict[str, Any]]:
    """For `most` of the episodes, spread evenly from the worst reward to the best, in the order of the step."""
    rewards = scored.totals
    ranking = sorted(range(len(episodes)), key=lambda index: (rewards[index] is not None, rewards[index] or 0))
    count = len(episodes) if isinstance(most, str) else min(most, len(episodes))
    lines = []
    for index in sorted(ranking[place] for place in np.linspace(len(ranking) - 1, 0, count).round().astype(int)):
        episode = episodes[index]
        ended = episode.token_ids[-1] in encoder.eos_token_ids
        line = {
            "step": step,
            "row": episode.prompt.row,
            "sample": episode.sample,
            "prompt": episode.prompt.prompt,
            "completion": encoder.decode(episode.token_ids[:-1] if ended else episode.token_ids),
            "reward": rewards[index],
            "rewards": {name: values[index] for name, values in scored.by_name.items()},
            "advantage": float(advantages[index]),
            "cut_off": episode.truncated,
            "prompt_ids": episode.prompt.token_ids,
            "completion_ids": episode.token_ids,
        }
        if not all(episode.drawn):
            line["drawn"] = list(map(int, episode.drawn))
        if episode.tool_calls:
            line["messages"] = episode.completion
        if scored.extras:
            line["extra"] = {name: values[index] for name, values in scored.extras.items()}
        lines.append(line)
    return lines


def append(folder: RunFolder, lines: Sequence[dict[str, Any]]) -> None:
    """Rank 0 only."""
    if lines:
        with atomic_files.writing(folder.rollouts), folder.rollouts.open("ab") as file:
            file.writelines(json.dumps(line, default=str).encode() + b"\n" for line in lines)


def rewind(folder: RunFolder, step: int, *, repeats: bool) -> None:
    """Keep the lines up to a checkpoint's step. Unless the run `repeats` the later ones, the file is set aside first.

    Rank 0 only.
    """
    path = folder.rollouts
    if not path.exists():
        return
    with atomic_files.writing(path):
        with path.open("rb") as file:
            size = 0
            for line in file:
                if not _is_up_to(line, step):
                    break
                size += len(line)
            if size == path.stat().st_size:
                return
            if not repeats:
                file.seek(0)
                folder.set_aside(path)
                path.write_bytes(file.read(size))
        os.truncate(path, size)


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):  # a kill cut it short
        return False
