import json
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.evaluation.answering import asked
from tuner.config import load_config
from tuner.data.tokenizer import Tokenizer
from tuner.evaluation.answer_parser import final_number, json_within, same_arguments, tool_calls
from tuner.evaluation.questions import Question
from tuner.evaluation.scorers import Scorer, summarise
from tuner.generation.prompt import Prompt, PromptEncoder
from tuner.models.hub import find_model

LEAST = ["model.path=m", "dataset.path=d", "output_dir=o"]
ARGUMENTS = {"city": "São Paulo", "days": 3, "zip": "01310"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}


def scores(expected, answer, **message):
    question = Question(Prompt(asked("?")), {"role": "assistant", "content": expected, **message}, {}, False)
    return Scorer(load_config(None, LEAST), [question], [expected]).score(question, expected, answer)


def test_exact_match_ignores_only_outer_space_and_reasoning():
    assert scores("Yes", "<think>No</think>\n Yes\n") == {"exact_match": 1}
    assert scores("Yes", "yes") == scores("Yes", "Yes.") == {"exact_match": 0}


@pytest.mark.parametrize(
    ("answer", "values"),
    [
        ('{"b":{"c":true},"a":1.0}', [1, 1, 1, 1]),
        ('Sure:\n```json\n{"a": 1, "b": {"c": true}}\n```', [0, 1, 1, 1]),
        ('{"a": "1", "b": {"c": 1}}', [1, 0, 0, 0]),
        ('{"a": 1, "b": {"c": true}, "d": 0}', [1, 0, 1, 1]),
        ('{"a": 1, "b": NaN}', [0, 0, 0, 0]),
        ("[" * 3000, [0, 0, 0, 0]),
    ],
    ids=range(6),
)
def test_json(answer, values):
    names = ["json_valid", "json_match", "field.a", "field.b.c"]
    assert scores('{"a": 1, "b": {"c": true}}', answer) == {"exact_match": 0, **dict(zip(names, values, strict=True))}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 3 = 5\n#### 1,250 (in 2024)", "1250"),
        ("So \\boxed{-7}, as in step 2", "-7"),
        ("She pays $18.00.", "18"),
        ("It is 10-4", "4"),
        ("a loss of -$3.5", "-7/2"),
        ("1,2,3", "3"),
        ("about 3/4", "3/4"),
        ("or .5", "1/2"),
    ],
)
def test_final_number(text, number):
    assert final_number(text) == Fraction(number)
    assert scores(f"#### {number}", text) == {"exact_match": 0, "final_number": 1}
    assert scores("#### 99", text)["final_number"] == scores(number, "no idea")["final_number"] == 0


@given(st.text(st.sampled_from('{}[]":,.-/#019 aE\\') | st.characters()))
def test_any_answer_is_scored(answer):
    for expected, message in [("#### 1", {}), ('{"a": 1}', {}), ("call", {"tool_calls": [CALL]})]:
        assert set(scores(expected, answer, **message).values()) <= {0, 1}


@given(st.dictionaries(st.text(), st.integers() | st.text(st.characters(exclude_characters="`")), min_size=1))
def test_json_is_found_among_words(value):
    assert json_within(f"Here it is: {json.dumps(value)}. Anything else?") == value


def test_tool_calls():
    def judged(*calls):
        answer = "".join(f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in calls)
        found = scores("unused", answer, tool_calls=[CALL, {"function": {"name": "time", "arguments": {}}}])
        return found["tool_name"], found["tool_arguments"]

    assert judged(("time", {}), ("weather", json.dumps(ARGUMENTS))) == (1, 1)
    assert judged(("weather", ARGUMENTS | {"days": "3"}), ("time", {})) == (1, 0)
    assert judged(("weather", ARGUMENTS)) == judged() == judged(("time", {}), ("time", {})) == (0, 0)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "deepseekv3", "qwen3_6"])
def test_calls_are_read_as_real_templates_write_them(tiny_model, name):
    from importlib.util import find_spec

    template = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    cfg = load_config(None, [*LEAST, f"model.path={tiny_model}", f"tokenizer.chat_template={template}"])
    tokenizer = Tokenizer(cfg, find_model(cfg.model))
    tokenizer.special_tokens["bos_token"], tokenizer._chats = "<|endoftext|>", {}
    ((tool, arguments),) = tool_calls(
        PromptEncoder(tokenizer, []).answer_text(Prompt(asked("?")), CALLING), ["weather"]
    )
    assert tool == "weather" and same_arguments(arguments, ARGUMENTS)
    assert not same_arguments(arguments, ARGUMENTS | {"days": 4})


def test_intervals():
    """The shares' are Newcombe's (1998) worked examples of Wilson's method."""
    for right, rows, low, high in [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)]:
        found = summarise([{"a": float(n < right)} for n in range(rows)])["a"]
        assert found == pytest.approx({"value": right / rows, "low": low, "high": high, "rows": rows}, abs=1e-4)
    spread = 1.96 * (400**2 / 12 / 400) ** 0.5
    found = summarise([{}, *({"a": float(n)} for n in range(400))])["a"]
    assert found == pytest.approx({"value": 199.5, "low": 199.5 - spread, "high": 199.5 + spread, "rows": 400}, abs=1)
