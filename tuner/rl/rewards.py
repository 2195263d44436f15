"""The rewards of a step's episodes, from functions that are called as TRL calls them and from `tune eval`'s scores."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from tuner.config.run_checks import seconds
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.randomness import key_of
from tuner.core.terminal import printable
from tuner.data.notes import counted, excerpt
from tuner.errors import RunError, UserError
from tuner.rl.reward_functions import BadResult, RewardFunction, TrainerState, checked_values, load_reward
from tuner.rl.reward_images import IMAGE_COLUMNS, files_of, image_keywords
from tuner.rl.rollout import Episode, PromptRow
from tuner.rl.score_rewards import ScoreReward
from tuner.rl.user_calls import Caller, Outcome, TimedOut, place_of, seeded

log = logging.getLogger("tuner")

_ROWS_NAMED = 3


@dataclass(frozen=True)
class Scored:
    """Each list has a value for each episode. A reward of None does not apply to that episode."""

    totals: list[float | None]  # the weighted sum; None where no reward applies
    by_name: dict[str, list[float | None]]
    metrics: dict[str, float]  # the means of what the functions gave to `log_metric`
    extras: dict[str, list[Any]]  # what they gave to `log_extra`


@dataclass
class _Logged:
    """What reward functions log in one step."""

    episodes: int
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(map(_loggable, values))

    def extra_columns(self) -> dict[str, list[Any]]:
        """Where two rewards log the same column, the first one's values."""
        return {name: (values + [None] * self.episodes)[: self.episodes] for name, values in self.extras.items()}


class Rewards:
    """Only rank 0 imports and calls the functions, once a step with all of its episodes.

    So a function that keeps state, draws at random or asks a server gives every layout the same rewards.
    """

    def __init__(self, cfg: Config) -> None:
        assert cfg.grpo is not None
        self._cfg, self._keys = cfg, cfg.grpo
        self._timeout = seconds(cfg.grpo, "timeout")
        self._columns: dict[str, None] = {}
        self._has_images = False  # in any row
        self._caller = Caller()

    def load(self) -> list[str]:
        """Import the functions, or refuse one. Returns the names under which the rewards are logged."""
        return list(self._rewards)

    def check(self, prompts: Iterable[PromptRow]) -> None:
        """Refuse a reward that does not load, or that needs what these rows lack. It calls none. Rank 0 only."""
        scores = [reward for reward in self._rewards.values() if isinstance(reward, ScoreReward)]
        rows, suited = 0, Counter[str]()
        for prompt in prompts:
            rows += 1
            self._columns |= dict.fromkeys(prompt.columns)
            self._has_images |= bool(files_of(prompt))
            suited.update(score.name for score in scores if score.applies_to(prompt))
        for index, reward in enumerate(self._rewards.values()):
            described = self._cfg.describe(f"grpo.rewards.{index}")
            if isinstance(reward, RewardFunction):
                reward.check_columns([*self._columns, *(IMAGE_COLUMNS if self._has_images else ())], described)
            elif not suited[reward.name]:
                raise UserError(
                    f"{described}, which needs rows with {reward.needs}. No row has that.\n"
                    "Name the column with dataset.column_map, add it with dataset.transform, or choose another reward."
                )
            elif unsuited := rows - suited[reward.name]:
                log.warning(f"{reward.name} leaves out {counted(unsuited, 'row')} of {rows:,} without {reward.needs}.")

    def score(self, episodes: Sequence[Episode], step: int, state: TrainerState) -> Scored:
        """`step` is 0 before the training. Every rank calls this, and gets the same rewards or the same RunError."""
        return ranks.on_rank_zero(lambda: self._score(episodes, step, state))

    def close(self) -> None:
        self._caller.close()
        for reward in vars(self).get("_rewards", {}).values():
            if isinstance(reward, ScoreReward):
                reward.close()

    @cached_property
    def _rewards(self) -> dict[str, RewardFunction | ScoreReward]:
        """By the name that is logged. Of two with the same, the second is NAME_2."""
        found: dict[str, RewardFunction | ScoreReward] = {}
        for index, given in enumerate(self._keys.rewards):
            reward = load_reward(given, self._cfg.describe(f"grpo.rewards.{index}"))
            name, number = reward.name, 1
            while name in found:
                number += 1
                name = f"{reward.name}_{number}"
            found[name] = reward
        return found

    def _score(self, episodes: Sequence[Episode], step: int, state: TrainerState) -> Scored:
        logged = _Logged(len(episodes))
        functions = {name: each for name, each in self._rewards.items() if isinstance(each, RewardFunction)}
        calls = [self._call(function, episodes, state, logged) for function in functions.values()]
        by_name: dict[str, list[float | None]] = {}
        with seeded(key_of("rewards", self._cfg.seed, step, [each.prompt.row for each in episodes])):
            outcomes = dict(zip(functions, self._caller.run(calls, self._timeout), strict=True))
            for name, reward in self._rewards.items():
                if isinstance(reward, ScoreReward):
                    by_name[name] = [reward.score(episode) for episode in episodes]
                    continue
                try:
                    by_name[name] = self._values(reward, outcomes[name], episodes, state)
                except BadResult as failure:
                    raise self._stop(name, failure, episodes, step) from None
        weights = self._keys.reward_weights or [1.0] * len(by_name)
        totals = [_weighted([values[index] for values in by_name.values()], weights) for index in range(len(episodes))]
        metrics = {name: sum(values) / len(values) for name, values in logged.metrics.items()}
        return Scored(totals, by_name, metrics, logged.extra_columns())

    def _call(
        self, function: RewardFunction, episodes: Sequence[Episode], state: TrainerState, logged: _Logged
    ) -> Callable[[], Any]:
        names = {*self._columns, *function.required, *(name for each in episodes for name in each.prompt.columns)}
        keywords: dict[str, Any] = {
            name: [each.prompt.columns.get(name) for each in episodes] for name in sorted(names)
        }
        keywords |= {
            "prompts": [each.prompt.prompt for each in episodes],
            "completions": [each.completion for each in episodes],
            "completion_ids": [each.token_ids for each in episodes],
            "trainer_state": state,
        }
        if self._has_images and any(map(function.takes, ("prompts", *IMAGE_COLUMNS))):
            with_images = image_keywords([each.prompt for each in episodes])
            # A row's own column of that name, which `column_map` passed over, stays what it is.
            keywords |= {name: each for name, each in with_images.items() if name not in self._columns}
        # A function may change its arguments, which are the rows and tokens that are trained.
        loggers = {"log_metric": logged.log_metric, "log_extra": logged.log_extra}
        return partial(function.function, **deepcopy(function.accepted(keywords)) | function.accepted(loggers))

    def _values(
        self, function: RewardFunction, outcome: Outcome, episodes: Sequence[Episode], state: TrainerState
    ) -> list[float | None]:
        error = outcome.error
        if error is None:
            return checked_values(outcome.value, len(episodes))
        index = self._episode_that_fails(function, error, episodes, state)
        if isinstance(error, TimedOut):
            fix = f"{self._cfg.describe('grpo.timeout')}: raise it if the function really takes that long."
            raise BadResult(f"did not return within {self._timeout:g} s{place_of(error)}", index, fix)
        fix = "It must score any completion, and may return None for one that it does not apply to."
        if isinstance(error, TypeError | AttributeError):
            fix += "\nA completion is a list of messages, unless the row's prompt is text and there are no tools."
        raise BadResult(f"raised {type(error).__name__}: {str(error)[:500]}{place_of(error)}", index, fix)

    def _episode_that_fails(
        self, function: RewardFunction, error: BaseException, episodes: Sequence[Episode], state: TrainerState
    ) -> int | None:
        """The first on which the function fails alone as it failed on all. The search takes one timeout at most."""
        started = time.monotonic()
        for index, episode in enumerate(episodes):
            left = self._timeout and self._timeout - (time.monotonic() - started)
            if left is not None and left <= 0:
                break
            again = self._caller.run([self._call(function, [episode], state, _Logged(1))], left)[0].error
            if isinstance(again, TimedOut) and left and self._timeout and left < self._timeout / 2:
                break  # the function is slow on all of them
            if type(again) is type(error) and str(again) == str(error):
                return index
        return None

    def _stop(self, name: str, failure: BadResult, episodes: Sequence[Episode], step: int) -> RunError:
        if failure.index is None:
            rows = list(dict.fromkeys(each.prompt.where for each in episodes))
            more = f" and {len(rows) - _ROWS_NAMED:,} more" if len(rows) > _ROWS_NAMED else ""
            place = f"The rows were {'; '.join(rows[:_ROWS_NAMED])}{more}."
        else:
            episode = episodes[failure.index]
            place = f"The row is {episode.prompt.where}, and the completion {excerpt(episode.completion, 200)}."
        when = f"At step {step}" if step else "Before training"
        return RunError(printable(f"{when}, the reward {name} {failure.problem}.\n{place}\n{failure.fix}"))


def _weighted(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    terms = [weight * value for weight, value in zip(weights, values, strict=True) if value is not None]
    return sum(terms) if terms else None


def _loggable(value: Any) -> Any:
    """As a line of JSON can hold it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if plain else str(value)
