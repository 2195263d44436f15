import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.evaluation.answering import asked
from tuner.config import load_config
from tuner.data.tokenizer import Tokenizer
from tuner.evaluation.answer_parser import json_within, same_arguments
from tuner.evaluation.confidence import summarise
from tuner.evaluation.math_answers import MathComparer, final_result
from tuner.evaluation.questions import Question
from tuner.evaluation.scorers import Scorer
from tuner.evaluation.tool_notations import tool_calls
from tuner.generation.prompt import Prompt, PromptEncoder
from tuner.models.hub import find_model

LEAST = ["model.path=m", "dataset.path=d", "output_dir=o"]
ARGUMENTS = {"city": "São Paulo", "days": 3, "zip": "01310"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}


def scores(expected, answer, cut_off=False, **message):
    question = Question(Prompt(asked("?")), {"role": "assistant", "content": expected, **message}, {}, False)
    with closing(Scorer(load_config(None, LEAST), [question], [expected])) as scorer:
        return scorer.score(question, expected, answer, cut_off=cut_off)


@pytest.fixture(scope="module")
def comparer():
    with closing(MathComparer()) as comparer:
        yield comparer


def encoder_of(model, name):
    template = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    cfg = load_config(None, [*LEAST, f"model.path={model}", f"tokenizer.chat_template={template}"])
    tokenizer = Tokenizer(cfg.tokenizer, find_model(cfg.model))
    tokenizer.special_tokens["bos_token"], tokenizer._chats = "<|endoftext|>", {}
    return PromptEncoder(tokenizer, [])


def test_exact_match_ignores_only_outer_space():
    assert scores("Yes", "\n Yes\n") == {"exact_match": 1}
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
        ("It is 10-4", "10-4"),
        ("a loss of -$3.5", "-7/2"),
        ("1,2,3", "1,2,3"),
        ("about 3/4", "3/4"),
        ("or .5", "1/2"),
    ],
)
def test_final_number(comparer, text, number):
    assert comparer.equal(number, final_result(text)) and not comparer.equal("99", final_result(text))


def test_an_answer_without_a_result_is_wrong():
    assert scores("#### 7", "It is 7") == {"exact_match": 0, "final_number": 1}
    assert scores("#### 7", "no idea")["final_number"] == scores("7", "3 + 7", cut_off=True)["final_number"] == 0
    assert scores("7", "\\boxed{7}, because 3", cut_off=True)["final_number"] == 1


@pytest.mark.parametrize(
    ("expected", "answer", "right"),
    [
        (r"\boxed{\frac{1}{2}}", r"\boxed{\frac{1}{5}}", False),
        ("#### 5", r"\boxed{5\sqrt{2}}", False),
        ("#### 2", r"The side is 5\sqrt{2}.", False),
        ("#### 2", "The side is 5√2", False),
        ("#### 3", "It is 2^3", False),
        ("#### 7:15", "We meet at 4:15.", False),
        ("#### 2:20", r"\boxed{3:30}", False),
        ("2.5e12", "4.0e12", False),
        ("2.5e-12", r"$4.0 \times 10^{-12}$", False),
        ("#### 1", "#### Step 1\nWe get 8.", False),
        ("#### 8", r"\boxed{8} is wrong, so \boxed{9}", False),
        ("4 1/4", "It takes 7 1/4", False),
        ("4", "4½", False),
        ("4", "It is 4²", False),
        ("3 000", "8 000", False),
        ("2,5", "6,5", False),
        ("2031-04-09", "On 2030-03-09.", False),
        ("2.0.1", "Version 3.0.1", False),
        ("2-3", "4-5", False),
        ("(4, 1)", "The point is (7, 1).", False),
        ("4", "\N{EN DASH}4", False),
        ("4.25", "It takes 4 1/4 hours.", True),
        ("4.5", "4½", True),
        ("16", "4²", True),
        ("25", "The area is 25 m².", True),
        ("3000", "It costs 3\N{NARROW NO-BREAK SPACE}000 €.", True),
        ("2031-04-09", "On 2031-4-9.", True),
        (r"\boxed{(4,1)}", "The point is (4, 1).", True),
        ("1200", "The total (1,200)", True),
        ("#### 6", "10-4=<<10-4=6>>6", True),
        ("#### 8", r"\boxed {8}, as in step 2", True),
        ("0.25", r"\boxed{\frac{1}{4}}", True),
        ("0.25", r"So we get \dfrac{1}{4}.", True),
        ("45000", r"\boxed{45{,}000}", True),
        ("45000", r"It costs \$45{,}000.", True),
        ("#### 8", "#### Step 1\nAdd 3 and 5.\n#### 2. Result\nWe get 8.", True),
        ("#### 8", "#### 8\n\nQuestion: what is 4 + 5?", True),
        (r"\boxed{\sqrt{50}}", r"The side is $x = 5\sqrt{2}$ long.", True),
        (r"\boxed{x^2 - 1}", r"\boxed{(x-1)(x+1)}", True),
        ("2.5e12", r"about 2.5 \times 10^{12}", True),
        ("#### 7:15", "We meet at 07:15 AM.", True),
        ("#### 10", "One costs $5 and two cost $10.", True),
        ("#### 12", r"\boxed{12 \text{ apples}}", True),
    ],
)
def test_mathematical_answers(comparer, expected, answer, right):
    assert comparer.equal(final_result(expected), final_result(answer)) == right


def test_comparing_works_on_any_thread_and_leaves_the_callers_alarm(comparer):
    before = signal.getsignal(signal.SIGALRM)
    signal.alarm(1000)
    try:
        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(comparer.equal, ["1/2", "1/3"], ["0.5", "0.5"])) == [True, False]
        assert comparer.equal("2/4", "0.5")
    finally:
        left = signal.alarm(0)
    assert left > 900 and signal.getsignal(signal.SIGALRM) is before


def test_a_comparison_that_never_ends_is_wrong(monkeypatch):
    monkeypatch.setattr("tuner.evaluation.math_answers._PATIENCE", 0.2)
    with closing(MathComparer()) as comparer, ThreadPoolExecutor(1) as thread:
        assert thread.submit(comparer.equal, "1", "9^{9^{9^{9}}}").result() is False


ANY_TEXT = st.text(st.sampled_from('{}[]":,.-/#$^019 aeE\\') | st.characters())


@given(ANY_TEXT)
def test_any_answer_is_scored(comparer, answer):
    assert comparer.equal("1", final_result(answer)) in (True, False)
    for expected, message in [('{"a": 1}', {}), ("call", {"tool_calls": [CALL]})]:
        assert set(scores(expected, answer, **message).values()) <= {0, 1}


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "gptoss", "glm4moe", "mistral_medium_3_5", "muse_spark", "inkling"]
)
def test_reasoning_is_told_from_the_answer_as_the_template_marks_it(tiny_model, name):
    encoder, prompt = encoder_of(tiny_model, name), Prompt(asked("?"))
    marks, text, plain = encoder.reasoning, encoder.text_of(prompt), {"role": "assistant", "content": "It is 8"}

    def generated(message):  # this tokenizer spells the end token out
        return encoder.answer_text(prompt, message).partition("It is 8")[0] + "It is 8"

    thinking = generated(plain | {"reasoning_content": "Perhaps 7"})
    assert "Perhaps 7" in thinking and marks.answer_in(thinking, text) == "It is 8"
    assert marks.answer_in(generated(plain), text) == "It is 8"
    unclosed = thinking.partition("Perhaps 7")[0] + "Perhaps 7"
    assert marks.answer_in(unclosed, text) == marks.answer_in(unclosed, text, cut_off=True) == ""


def test_a_finetune_may_skip_the_reasoning_that_its_prompt_opens(tiny_model):
    encoder = encoder_of(tiny_model, "deepseek_r1_distill")
    marks, text = encoder.reasoning, encoder.text_of(Prompt(asked("?")))
    assert marks.answer_in("Perhaps 7</think>8", text) == marks.answer_in("8", text) == "8"
    assert marks.answer_in("Perhaps 7", text, cut_off=True) == ""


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
    ((tool, arguments),) = tool_calls(
        encoder_of(tiny_model, name).answer_text(Prompt(asked("?")), CALLING), ["weather"]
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
