"""Scored completions as the loss needs them, and their way into micro-batches."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress, groupby

import numpy as np
import torch
from torch import Tensor

from tuner.config.schema.grpo import GRPOConfig
from tuner.core import ranks
from tuner.core.batch import Batch, Row
from tuner.data import load_balance
from tuner.data.batcher import Batcher
from tuner.data.splits import Split
from tuner.objectives.grpo import ADVANTAGE, SAMPLER_LOG_PROB, TARGET_SHARE, WEIGHT
from tuner.rl.rollout import Episode


@dataclass
class Trajectory:
    row: int  # of its prompt
    token_ids: list[int]  # that follow the prompt
    drawn: list[bool]
    advantage: float
    log_probs: dict[str, list[float]]  # by the name of their column, each with a value for every drawn token

    @property
    def length(self) -> int:
        """The tokens that the model drew."""
        return sum(self.drawn)


@dataclass
class Rollout:
    """What one step sampled. It serves that step and its further iterations, and is the same on every rank."""

    step: int
    trajectories: list[Trajectory]
    metrics: dict[str, float]

    @staticmethod
    def of(step: int, episodes: Sequence[Episode], advantages: Sequence[float], metrics: dict[str, float]) -> "Rollout":
        trajectories = []
        for each, advantage in zip(episodes, advantages, strict=True):
            log_probs = {SAMPLER_LOG_PROB: list(compress(each.log_probs, each.drawn))}
            trajectories.append(Trajectory(each.prompt.row, each.token_ids, each.drawn, advantage, log_probs))
        return Rollout(step, trajectories, metrics)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def from_bytes(content: bytes) -> "Rollout":
        stored = json.loads(content)
        return Rollout(stored["step"], [Trajectory(**each) for each in stored["trajectories"]], stored["metrics"])


def deal(trajectories: Sequence[Trajectory], trained: Sequence[int], split: Split, batcher: Batcher) -> list[Batch]:
    """This rank's micro-batches of the `trained` trajectories, whose indices are the batches' `row_ids`.

    A group stays on one rank, which then computes its prompt once. Only too few groups for the ranks are divided.
    """
    groups = [list(group) for _, group in groupby(trained, key=lambda index: trajectories[index].row)]
    pieces = -(-batcher.dp_size // max(1, len(groups)))
    groups = [group[first::pieces] for group in groups for first in range(min(pieces, len(group)))]
    lengths = [
        split.length(trajectories[group[0]].row) + sum(len(trajectories[index].token_ids) for index in group)
        for group in groups
    ]
    own = load_balance.deal(lengths, batcher.dp_size)[batcher.dp_rank]
    return batcher.micro_batches([_row(index, trajectories[index], split) for each in own for index in groups[each]])


def with_columns(batches: Sequence[Batch], rollout: Rollout, trained: Sequence[int], grpo: GRPOConfig) -> list[Batch]:
    """With what `GRPOLoss` reads."""
    trajectories = rollout.trajectories
    lengths = np.array([each.length for each in trajectories])
    targets = lengths[list(trained)].sum()  # by which the engine divides
    by_trajectory = {
        ADVANTAGE: np.array([each.advantage for each in trajectories]),
        WEIGHT: targets * _token_weights(lengths, grpo),
        TARGET_SHARE: np.full(len(lengths), targets / lengths.sum()),
    }

    def columns(batch: Batch) -> dict[str, Tensor]:
        owners, held = np.array(batch.row_ids)[batch.target_rows.numpy()], [trajectories[i] for i in batch.row_ids]
        values = {name: each[owners] for name, each in by_trajectory.items()}
        values |= {name: np.concatenate([each.log_probs[name] for each in held]) for name in held[0].log_probs}
        return {name: torch.from_numpy(each).float() for name, each in values.items()}

    return [replace(batch, columns=columns(batch)) for batch in batches]


def collect(
    rollout: Rollout, name: str, batches: Sequence[Batch], log_probs: Sequence[Tensor | None], default: str
) -> None:
    """Give every rank's trajectories the log-probabilities that the ranks have for their batches' targets. Collective.

    NaN stands for a target that another rank has. What no rank has is copied from the column `default`.
    """
    own: dict[int, np.ndarray] = {}
    for batch, values in zip(batches, log_probs, strict=True):
        if values is not None:
            parts = values.cpu().split([rollout.trajectories[index].length for index in batch.row_ids])
            own |= {index: part.numpy() for index, part in zip(batch.row_ids, parts, strict=True)}
    reports: list[Mapping[int, np.ndarray]] = ranks.from_all_ranks(own)
    for index, trajectory in enumerate(rollout.trajectories):
        merged = np.array(trajectory.log_probs[default])
        for part in (report[index] for report in reports if index in report):
            merged = np.where(np.isnan(part), merged, part)
        trajectory.log_probs[name] = merged.tolist()


def _row(index: int, trajectory: Trajectory, split: Split) -> Row:
    (prompt,) = split.row(trajectory.row).sequences
    tokens = np.concatenate([prompt.tokens, trajectory.token_ids])
    loss_mask = np.concatenate([np.zeros(len(prompt.tokens), bool), trajectory.drawn])
    return Row(index, [prompt._replace(id=index, tokens=tokens, loss_mask=loss_mask)])


def _token_weights(lengths: np.ndarray, grpo: GRPOConfig) -> np.ndarray:
    """For each trajectory, the weight that each of its tokens has in the step's loss."""
    if grpo.loss in ("grpo", "gspo"):
        return 1 / (len(lengths) * lengths)
    divisor = len(lengths) * grpo.max_new_tokens if grpo.loss == "dr_grpo" else lengths.sum()
    return np.full(len(lengths), 1 / divisor)
