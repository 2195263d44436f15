"""The scores of one answer."""

import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from numbers import Real
from typing import Any

import numpy as np

from tuner.config.components import resolve
from tuner.config.schema import Config
from tuner.core.terminal import printable
from tuner.data.notes import excerpt
from tuner.data.readers.sources import _failure
from tuner.errors import UserError, did_you_mean
from tuner.evaluation import answer_parser
from tuner.evaluation.answer_parser import NOT_JSON, fields_of, parse_json, same_json
from tuner.evaluation.math_answers import MathComparer, final_result, is_numeric_answer
from tuner.evaluation.questions import Question
from tuner.evaluation.tool_notations import tool_calls
from tuner.run.publish.score_terms import MACRO_F1, MOST_CLASSES

Scores = dict[str, float]
# Beside the scores, in --json.
_RESERVED = ("model", "label", "rows", "intervals", "metric", "cut_off", "unanswered", "by_class", "by_field", "versus")


class Scorer:
    """Each score applies to the rows whose expected answer suits it. It is given texts without reasoning."""

    def __init__(self, cfg: Config, questions: Sequence[Question], expected: Sequence[str]) -> None:
        self._cfg = cfg
        self._own = resolve(cfg.eval.scorer, cfg.describe("eval.scorer")) if cfg.eval.scorer else None
        if self._own is not None and not callable(self._own):
            raise UserError(f"{cfg.describe('eval.scorer')}, which is not a function.")
        self._parameters = set(inspect.signature(self._own).parameters) if self._own is not None else set()
        self._math = MathComparer()
        # A few answers that happen to end with a digit do not make a sum of the task.
        numeric = sum(
            is_numeric_answer(text) and "tool_calls" not in question.expected and not _is_structured(text)
            for question, text in zip(questions, expected, strict=True)
        )
        self._numbers = 2 * numeric > len(questions) or cfg.eval.metric == "final_number"
        self.metric = self._choose_metric(questions, expected)

    @property
    def allows_long_answers(self) -> bool:
        """Whether an answer may be right though it is much longer than the expected one."""
        return self._numbers or self._own is not None

    def score(
        self, question: Question, expected: str, answer: str, *, generated: str | None = None, cut_off: bool = False
    ) -> Scores:
        """`expected` is the row's answer as this model would write it. `generated` is `answer` with its reasoning."""
        expected, answer = expected.strip(), answer.strip()
        return self._built_in(question, expected, answer, cut_off) | self._users(question, expected, answer, generated)

    def score_unanswered(self, question: Question, expected: str) -> Scores:
        """0 in each score that the row would have had."""
        of_a_row = [] if self.metric == MACRO_F1 else [self.metric]
        return dict.fromkeys([*of_a_row, *self.score(question, expected, expected)], 0.0)

    def close(self) -> None:
        self._math.close()

    def _choose_metric(self, questions: Sequence[Question], expected: Sequence[str]) -> str:
        """Scoring the expected answers shows which scores there are, and any fault in the user's function."""
        names: dict[str, None] = {}
        own: list[str] = []
        for question, text in zip(questions, expected, strict=True):
            own = own or list(self._users(question, text, text))
            names |= dict.fromkeys([*self._built_in(question, text, text), *own])
        if self._own and not own:
            raise UserError(
                f"{self._cfg.describe('eval.scorer')}, which returned no score for any expected answer.\n"
                "Return a number, True or False, or a dict of those."
            )
        metric = self._cfg.eval.metric or [*own, "exact_match"][0]
        if 2 <= len({text.strip() for text in expected}) <= MOST_CLASSES:
            names[MACRO_F1] = None
        if metric not in names:
            raise UserError(
                printable(
                    f"{self._cfg.describe('eval.metric')}, which these rows do not have.{did_you_mean(metric, names)}\n"
                    f"Their scores are {', '.join(list(names)[:20])}."
                )
            )
        return metric

    def _built_in(self, question: Question, expected: str, answer: str, cut_off: bool = False) -> Scores:
        scores: dict[str, bool] = {"exact_match": answer == expected}
        if calls := question.expected.get("tool_calls"):
            scores |= tool_scores([call["function"] for call in calls], question, answer, scores["exact_match"])
        elif _is_structured(expected):
            wanted, given = parse_json(expected), answer_parser.json_within(answer)
            scores |= {"json_valid": parse_json(answer) is not NOT_JSON, "json_match": same_json(given, wanted)}
            fields = dict(fields_of(given))
            for name, value in fields_of(wanted):
                scores[f"field.{name}"] = same_json(fields.get(name, NOT_JSON), value)
        elif self._numbers and (result := final_result(expected)) is not None:
            # The number at which an answer was cut off is not its result.
            scores["final_number"] = self._math.equal(result, final_result(answer, only_marked=cut_off))
        return {name: float(value) for name, value in scores.items()}

    def _users(self, question: Question, expected: str, answer: str, generated: str | None = None) -> Scores:
        if self._own is None:
            return {}
        opening = (
            f"{self._cfg.describe('eval.scorer')}, which for the answer {excerpt(answer)} to {question.prompt.row}"
        )
        optional = {"row": question.source, "generated": answer if generated is None else generated}
        try:
            with redirect_stdout(sys.stderr):  # its prints would break --json
                result = self._own(
                    answer, expected, **{name: optional[name] for name in self._parameters & set(optional)}
                )
        except Exception as error:
            raise UserError(
                printable(f"{opening} {_failure(error)}\nIt must take (answer, expected), and score any answer.")
            ) from None
        name = str(self._cfg.eval.scorer).replace(":", ".").rpartition(".")[2]
        scores = {k: v for k, v in (result if isinstance(result, Mapping) else {name: result}).items() if v is not None}
        if not all(isinstance(value, Real | np.bool_) and math.isfinite(value) for value in scores.values()):
            raise UserError(
                printable(f"{opening} returned {excerpt(result)}.\nReturn a number, True or False, or a dict of those.")
            )
        if taken := [key for key in scores if key in _RESERVED]:
            raise UserError(f"{self._cfg.describe('eval.scorer')}, which calls a score {taken[0]}. Rename it.")
        return {str(key): float(value) for key, value in scores.items()}


def _is_structured(text: str) -> bool:
    return isinstance(parse_json(text), dict | list)


def tool_scores(wanted: list[dict[str, Any]], question: Question, answer: str, exact: bool) -> dict[str, bool]:
    """The calls may come in any order. An answer that is exact is right in any notation, known or not."""
    known = [*wanted, *(tool.get("function", tool) for tool in question.prompt.tools)]
    given = tool_calls(answer, {each["name"] for each in known if isinstance(each.get("name"), str)})
    named = sorted(name for name, _ in given) == sorted(call["name"] for call in wanted)
    for call in wanted:
        same = (c for c in given if c[0] == call["name"] and answer_parser.same_arguments(c[1], call["arguments"]))
        if found := next(same, None):
            given.remove(found)
    return {"tool_name": exact or named, "tool_arguments": exact or (named and not given)}
