"""What episodes show of the learning."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from tuner.config.schema.grpo import GRPOConfig
from tuner.rl.advantages import by_group, deviation, has_signal
from tuner.rl.rewards import Scored
from tuner.rl.rollout import Episode
from tuner.run.metrics.step_line import LOGGED_BY_REWARD


def metrics_of(episodes: Sequence[Episode], scored: Scored, grpo: GRPOConfig) -> dict[str, float]:
    """Of one step."""
    means = EpisodeMeans()
    means.add(episodes, scored)
    metrics = means.result() | {LOGGED_BY_REWARD + name: value for name, value in scored.metrics.items()}
    if grpo.rewards:
        rewards = by_group(scored.totals, grpo.group_size)
        metrics |= {"reward_std": deviation(rewards), "no_signal_share": 1 - float(has_signal(rewards).mean())}
    if grpo.tools:
        calls = sum(each.tool_calls for each in episodes)
        metrics["tool_calls"] = calls / len(episodes)
        metrics["tool_error_share"] = sum(each.tool_errors for each in episodes) / max(1, calls)
    # Entropy is the mean surprise at a drawn token, so the draws estimate it with no pass over the vocabulary.
    metrics["entropy"] = -sum(sum(each.log_probs) for each in episodes) / sum(sum(each.drawn) for each in episodes)
    return metrics


class EpisodeMeans:
    """The metrics that are means over episodes. A reward's leaves out those that it does not apply to."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, episodes: Sequence[Episode], scored: Scored) -> None:
        series: dict[str, Sequence[float | None]] = {
            "reward": scored.totals,
            **{f"reward/{name}": values for name, values in scored.by_name.items()},
            "completion_length": [sum(each.drawn) for each in episodes],
            "cut_off_share": [each.truncated for each in episodes],
        }
        for name, values in series.items():
            self._values[name] += [each for each in values if each is not None]

    def result(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self._values.items() if values}
