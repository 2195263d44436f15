"""A reward function's side of TRL's convention: the keywords that it takes, and the list that it returns."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tuner.config.components import name_of, resolve
from tuner.core.terminal import printable
from tuner.data.notes import counted, excerpt
from tuner.errors import UserError, did_you_mean
from tuner.rl.score_rewards import NEEDS, ScoreReward, is_score

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_LARGEST = 1e18  # a group's variance must stay finite in fp32
_EXAMPLE = "Write it as `def reward(completions, **kwargs)`, and return a number or None for each completion."


@dataclass
class TrainerState:
    """The fields of transformers' class that tell a reward how far the training is."""

    global_step: int  # the steps that are done
    max_steps: int
    epoch: float
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True
    log_history: list[dict[str, float]] = field(default_factory=list)


class BadResult(Exception):
    """A call gave no rewards. `index` is of the episode that is to blame, where one is."""

    def __init__(self, problem: str, index: int | None, fix: str) -> None:
        self.problem, self.index, self.fix = problem, index, fix


class RewardFunction:
    def __init__(self, function: Callable[..., Any], described: str) -> None:
        if inspect.isclass(function) or not callable(function):
            raise UserError(f"{described}, which is not a function.\n{_EXAMPLE}")
        self.function = function
        self.name = name_of(function).strip("<>")
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # it is written in C
            raise UserError(f"{described}, which does not say which arguments it takes.\n{_EXAMPLE}") from None
        if any(each.kind == each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise UserError(f"{described}, which takes an argument by position only.\n{_EXAMPLE}")
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self.required = [each.name for each in named if each.default is each.empty]
        self._named = {each.name for each in named}
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)

    def takes(self, name: str) -> bool:
        return self._takes_all or name in self._named

    def accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if self.takes(name)}

    def check_columns(self, columns: Collection[str], described: str) -> None:
        for name in self.required:
            if name not in KEYWORDS and name not in columns:
                has = f"the rows' columns ({', '.join(list(columns)[:20])})" if columns else "no other column"
                raise UserError(
                    printable(
                        f"{described}, which needs the argument {name}, and no row has such a column."
                        f"{did_you_mean(name, [*KEYWORDS, *columns])}\nA reward gets lists by keyword: prompts, "
                        f"completions, completion_ids and {has}. A supervised row's last answer is `answer`."
                    )
                )


def load_reward(name: str, described: str) -> RewardFunction | ScoreReward:
    if is_score(name):
        return ScoreReward(name)
    if name.isidentifier():
        raise UserError(
            f"{described}, which is none of tune eval's scores.{did_you_mean(name, NEEDS)}\n"
            f"Those are {', '.join(NEEDS)} and field.NAME. For `def {name}` in my_code.py, write my_code.{name}."
        )
    return RewardFunction(resolve(name, described), described)


def checked_values(result: Any, count: int) -> list[float | None]:
    """From a list, an array or a tensor. Raises BadResult."""
    fix = "Return a list with a finite number or None for each completion."
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise BadResult(f"returned {excerpt(result)}, which is not a list", None, fix)
    if len(values) != count:
        raise BadResult(f"returned {counted(len(values), 'value')} for {counted(count, 'completion')}", None, fix)
    numbers = [None if value is None else _number(value) for value in values]
    for index, number in enumerate(numbers):
        if number is not None and not abs(number) <= _LARGEST:
            raise BadResult(f"returned {excerpt(values[index])}", index, fix)
    return numbers


def _number(value: Any) -> float:
    """NaN for what is no number."""
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
