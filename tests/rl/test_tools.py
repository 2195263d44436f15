"""Tool calls in each chat template's format, against transformers' rendering, and the turns of an episode."""

import asyncio
import json
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema

import tuner
from tests.data.helpers import TEMPLATES, make_tokenizer, source_of, tokenizer_for, trl_template, user
from tests.rl.script import scripted
from tests.support.tiers import slow
from tuner.data.tokenizer import Tokenizer
from tuner.data.tool_definitions import tool_definitions
from tuner.errors import UserError
from tuner.generation.prompt import PromptEncoder
from tuner.generation.sampling import Sampling
from tuner.rl import episodes
from tuner.rl.rollout import PromptRow
from tuner.rl.tool_format import ToolCall
from tuner.rl.tools import Tools

MAIN = ["qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "gptoss", "gemma4", "glm4moe", "olmo3_instruct"]
OTHERS = [
    path.stem
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if "tool_calls" in path.read_text() and not path.stem.endswith("_training") and path.stem not in MAIN
]
# One shows no calls. The others show a call only beside a content of None, which transformers takes out.
LEFT_OUT = ("mistral_v2", "deepseek_r1_distill", "deepseekv3_v3")
ARGUMENTS = {"city": "12", "days": 3, "exact": True, "tags": ["a, b", {"c": "weather {x}"}]}


def weather(city: str, days: int = 1, exact: bool = False, tags: list | None = None) -> str:
    """The forecast.

    Args:
        city: Its name or its code.
        days: How far ahead.
        exact: Whether to give numbers.
        tags: Anything.
    """
    return f"wet in {city}"


def set_up(folder, *tools, template=None, **keys):
    cfg = tuner.load_config(
        model=folder, tokenizer={"chat_template": template}, grpo={"rewards": ["exact_match"], "tools": tools, **keys}
    )
    return Tools(cfg), PromptEncoder(Tokenizer(cfg.tokenizer, source_of(folder)), [])


def in_template(folder, name):
    tools, encoder = set_up(tokenizer_for(folder, name), weather)
    return tools.format_for(encoder), encoder


def written_call(encoder, *arguments):
    """The prompt, and the turn that supervised training would teach for these calls, without its end token."""
    calls = [{"type": "function", "function": {"name": "weather", "arguments": each}} for each in arguments]
    turns = [user("Rain?"), {"role": "assistant", "content": "", "tool_calls": calls}]
    marked = encoder.tokenizer.chat(True).mark(turns, [get_json_schema(weather)], lambda _: None, False)[-1]
    start, end = marked.answers[-1]
    return turns, marked.text[:start], encoder.decode(encoder.encode(marked.text[start:end])[:-1])


@pytest.mark.parametrize("name", MAIN + slow(*(name for name in OTHERS if not name.startswith(LEFT_OUT))))
def test_a_call_is_read_and_its_result_follows_as_the_template_writes_it(tmp_path, name):
    tool_format, encoder = in_template(tmp_path, name)
    turns, prompt, turn = written_call(encoder, ARGUMENTS)
    message, calls = tool_format.read_turn(turn, prompt, cut_off=False)
    assert calls == [("weather", ARGUMENTS)] and message["tool_calls"] == turns[1]["tool_calls"]
    assert tool_format.read_turn(turn, prompt, cut_off=True)[1] == []
    assert tool_format.read_turn(turn[: turn.index("days") + 4], prompt, cut_off=False)[1] == [("", None)]
    assert tool_format.read_turn('The weather is {"a": 1}', prompt, cut_off=False)[1] == []

    result = {"role": "tool", "name": "weather", "content": "wet"}
    oracle = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="<s>", eos_token="</s>")
    messages = encoder.tokenizer.chat(True).capabilities.message_format([*turns, result])
    expected = oracle.apply_chat_template(
        messages, [weather], chat_template=trl_template(name), add_generation_prompt=True, return_dict=False
    )
    after = tool_format.tokens_after([result])
    assert expected[-len(after) :] == after and "wet" in encoder.decode(after)
    end = encoder.decode([expected[-len(after) - 1]])
    assert end == ("<|im_end|>" if name.startswith("olmo") else encoder.decode([tool_format.end_token_id]))


@pytest.fixture(scope="module", params=["qwen3", "gemma4", *slow("mistral_medium_3_5", "olmo3_instruct", "glm4moe")])
def template(request, tmp_path_factory):
    return in_template(tmp_path_factory.mktemp("template"), request.param)


TEXT = st.text("ab {}[]:,\"'\\é", max_size=8)
VALUES = st.recursive(
    st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(st.just("k"), inner),
    max_leaves=4,
)


@settings(max_examples=15)
@given(st.lists(st.fixed_dictionaries({"city": TEXT, "tags": st.lists(VALUES, max_size=2)}), min_size=1, max_size=3))
def test_any_arguments_come_back(template, arguments):
    tool_format, encoder = template
    _, prompt, turn = written_call(encoder, *arguments)
    assert tool_format.read_turn(turn, prompt, cut_off=False)[1] == [("weather", each) for each in arguments]


@settings(max_examples=40)
@given(st.data())
def test_any_damage_to_a_call_is_read_without_an_error(template, data):
    tool_format, encoder = template
    _, prompt, turn = written_call(encoder, ARGUMENTS)
    start, length = data.draw(st.integers(0, len(turn))), data.draw(st.integers(0, 9))
    message, calls = tool_format.read_turn(turn[:start] + data.draw(TEXT) + turn[start + length :], prompt, False)
    assert len(calls) <= 1 and json.dumps(message)


def test_markers_in_a_result_stay_text(template):
    tool_format, encoder = template
    added = encoder.tokenizer.backend.get_added_tokens_decoder()
    spelt = "".join(token.content for token in added.values() if '"' not in token.content)
    plain, marked = (
        tool_format.tokens_after([{"role": "tool", "name": "weather", "content": c}]) for c in ("x", spelt)
    )
    assert [each for each in marked if each in added] == [each for each in plain if each in added]
    assert spelt in encoder.decode(marked)


def test_only_a_call_in_the_own_format_and_outside_reasoning_counts(tmp_path):
    tool_format, _ = in_template(tmp_path, "qwen3")
    call = '<tool_call>{"name": "weather", "arguments": {"city": "x"}}</tool_call>'
    thought = tool_format.read_turn(f"<think>{call}</think>No.", "", False)
    assert thought == ({"role": "assistant", "content": "No.", "reasoning_content": call}, [])
    assert tool_format.read_turn('{"name": "weather", "arguments": {}}', "", False)[1] == []


def test_gpt_oss_may_name_the_tool_after_its_channel(tmp_path):
    tool_format, _ = in_template(tmp_path, "gptoss")
    turn = (
        "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary to=functions.forecast "
        '<|constrain|>json<|message|>{"city": "x"}'
    )
    message, calls = tool_format.read_turn(turn, "<|start|>assistant", False)
    assert calls == [("forecast", {"city": "x"})] and message["reasoning_content"] == "Ask."


def test_what_a_model_writes_is_never_run(tmp_path):
    tool_format, _ = in_template(tmp_path, "olmo3_instruct")
    turn = f"<function_calls>weather(city=open({str(tmp_path / 'made')!r}, 'w'))</function_calls>"
    assert tool_format.read_turn(turn, "", False)[1] == [("", None)] and not (tmp_path / "made").exists()


def test_a_template_without_tools_is_refused(tmp_path):
    tools, encoder = set_up(make_tokenizer(tmp_path), weather)
    with pytest.raises(UserError, match=r"no format for tool calls.*\n.*tokenizer.chat_template=chatml"):
        tools.format_for(encoder)


def test_a_definition_is_that_of_transformers_and_needs_no_args_section():
    def search(query: str, key: str) -> str:
        """Look it up."""

    def define(*tools):
        return tool_definitions(tuner.load_config(model="m", grpo={"rewards": ["exact_match"], "tools": tools}))

    first, second = define(weather, partial(search, key="secret"))
    assert first == get_json_schema(weather) and second["function"]["description"] == "Look it up."
    assert list(second["function"]["parameters"]["properties"]) == ["query"]
    for tools, refusal in [([lambda: 0], "not a function with a name"), ([weather] * 2, "another tool is called")]:
        with pytest.raises(UserError, match=refusal):
            define(*tools)
    with pytest.raises(UserError, match=r"cannot be described to the model: .* no docstring"):
        define(set_up)


def divide(a: int, b: int) -> float:
    """Divide a by b."""
    return a / b


def stall() -> None:
    """Wait."""
    time.sleep(600)


async def nap(seconds: float) -> str:
    """Wait."""
    await asyncio.sleep(seconds)
    return "rested"


def test_every_failure_goes_back_as_text(tmp_path):
    tools, _ = set_up(make_tokenizer(tmp_path), divide, stall, nap, tool_timeout=0.5)
    expected = [
        (("divide", {"a": 1, "b": 2}), "0.5"),
        (("nap", {"seconds": 0}), "rested"),
        (("divide", {"a": 1, "b": 0}), "{'error': 'ZeroDivisionError: division by zero'}"),
        (("divide", {"a": 1}), "Wrong arguments for divide: missing a required argument: 'b'"),
        (("os.system", {}), "There is no tool os.system. The tools are: divide, stall, nap."),
        (("", None), "The call is malformed."),
        (("stall", {}), "The call timed out."),
        (("nap", {"seconds": 600}), "The call timed out."),
    ]
    results = tools.run([ToolCall(*call) for call, _ in expected], seed=0)
    tools.close()
    assert all(text in result.message["content"] for result, (_, text) in zip(results, expected, strict=True))
    assert [result.failed for result in results] == [False] * 2 + [True] * 6


CALL = '<tool_call>\n{"name":"divide",  "arguments":{"b":2,"a":1}}</tool_call><|im_end|>'  # not as it would be rendered
RESULT = "\n<|im_start|>tool\n0.5<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("keys", "limit", "texts", "truncated"),
    [
        ({}, 400, [CALL, RESULT, CALL, RESULT, "Half.<|im_end|>"], False),
        ({"max_turns": 2}, 400, [CALL, RESULT, CALL], True),
        ({}, 80, [CALL], True),  # the result does not fit
        ({}, 100, [CALL, RESULT, CALL[:7]], True),
    ],
)
def test_turns_are_appended_as_drawn_within_the_limits(tmp_path, monkeypatch, keys, limit, texts, truncated):
    tools, encoder = set_up(make_tokenizer(tmp_path), divide, template="chatml", **keys)
    asked = []
    monkeypatch.setattr(episodes, "generate", scripted(tmp_path, [CALL, CALL, "Half.<|im_end|>"], asked))
    monkeypatch.setattr(episodes, "sampling_session", nullcontext)
    stages = SimpleNamespace(architecture=SimpleNamespace(max_positions=512))
    prompt = PromptRow(row=0, where="", prompt="Half?", messages=[user("Half?")], token_ids=[7, 8])
    options = {"encoder": encoder, "group_size": 1, "max_new_tokens": limit, "max_batch_tokens": 64, "tools": tools}
    [found] = episodes.sample_episodes(stages, [prompt], Sampling(), **options)

    pieces = [encoder.encode(text) for text in texts]
    assert found.token_ids == [token for piece in pieces for token in piece] and found.truncated == truncated
    assert found.drawn == [index % 2 == 0 for index, piece in enumerate(pieces) for _ in piece]
    assert found.log_probs == [-float(drawn) for drawn in found.drawn]
    assert asked[-1] + pieces[-1] == [7, 8, *found.token_ids]
    assert [turn["role"] for turn in found.completion] == ["assistant", "tool"] * (len(texts) // 2) + ["assistant"]
    assert truncated or (found.answer, found.tool_calls, found.tool_errors) == ("Half.", 2, 0)
