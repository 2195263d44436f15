"""`tune eval`'s scores as rewards. Each compares an episode's answer with the row's column `answer`."""

import json
from typing import Any

from tuner.data.readers.values import as_text
from tuner.evaluation import answer_parser
from tuner.evaluation.answer_parser import NOT_JSON, fields_of, parse_json, same_json
from tuner.evaluation.math_answers import MathComparer, final_result
from tuner.evaluation.questions import Question
from tuner.evaluation.scorers import tool_scores
from tuner.generation.prompt import Prompt
from tuner.rl.rollout import Episode, PromptRow

# What a row must have for each score to apply to it.
NEEDS = {
    "exact_match": "a column `answer`",
    "final_number": "a column `answer` with a number or a marked result",
    "json_valid": "a prompt",
    "json_match": "a column `answer` with a JSON object or list",
    "tool_name": "a last answer that calls a tool",
    "tool_arguments": "a last answer that calls a tool",
}
_FIELD = "field."


def is_score(name: str) -> bool:
    return name in NEEDS or name.startswith(_FIELD)


class ScoreReward:
    """A row that the score does not apply to gets None."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.needs = NEEDS.get(name, f"a column `answer` with a JSON object that has {name.removeprefix(_FIELD)}")
        self._math = MathComparer()

    def applies_to(self, prompt: PromptRow) -> bool:
        return self._expected(prompt) is not NOT_JSON

    def score(self, episode: Episode) -> float | None:
        expected = self._expected(episode.prompt)
        return None if expected is NOT_JSON else float(self._is_right(expected, episode))

    def close(self) -> None:
        self._math.close()

    def _expected(self, prompt: PromptRow) -> Any:
        """What the answer is compared with; `NOT_JSON` if the row has no such thing."""
        if self.name == "json_valid":
            return None
        answer = prompt.columns.get("answer")
        calls = answer.get("tool_calls") if isinstance(answer, dict) and "role" in answer else None
        if calls or self.name.startswith("tool_"):
            return [call["function"] for call in calls] if calls and self.name.startswith("tool_") else NOT_JSON
        text = as_text(answer).strip()
        if self.name == "exact_match":
            return text or NOT_JSON
        if self.name == "final_number":
            return final_result(text) or NOT_JSON
        value = parse_json(text)
        if self.name == "json_match":
            return value if isinstance(value, dict | list) else NOT_JSON
        return self._field_of(value)

    def _is_right(self, expected: Any, episode: Episode) -> bool:
        answer = episode.answer
        if self.name == "exact_match":
            return answer == expected
        if self.name == "final_number":  # the number at which an answer was cut off is not its result
            return self._math.equal(expected, final_result(answer, only_marked=episode.truncated))
        if self.name == "json_valid":
            return parse_json(answer) is not NOT_JSON
        if self.name.startswith("tool_"):
            question = Question(Prompt(episode.prompt.messages, episode.prompt.tools), {}, {}, False)
            return tool_scores(expected, question, _first_calls(episode), False)[self.name]
        given = answer_parser.json_within(answer)
        return same_json(given if self.name == "json_match" else self._field_of(given), expected)

    def _field_of(self, value: Any) -> Any:
        return dict(fields_of(value)).get(self.name.removeprefix(_FIELD), NOT_JSON)


def _first_calls(episode: Episode) -> str:
    """The calls of the model's first turn, which is the one that the row has an answer for."""
    calls = None if isinstance(episode.completion, str) else episode.completion[0].get("tool_calls")
    return json.dumps(calls, default=str) if calls else episode.answer
