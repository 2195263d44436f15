"""A conversation as each vendor's API writes it gives the tokens of the plain one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import WEATHER, assistant, call, decoded, prepare, refusal, user, write_rows
from tuner.config.schema.data import DatasetConfig, RowsConfig
from tuner.data.notes import Notes, Place, RowError
from tuner.data.readers.messages import read_messages
from tuner.data.readers.pairs import PairReader
from tuner.inference.chat import _PromptReader

OSLO, ROME = {"city": "Oslo"}, {"city": "Rome"}
RAIN, SUN = {"sky": "rain"}, {"sky": "sun"}
SCHEMA = WEATHER["function"]["parameters"]
NAMED = {"name": "weather", "description": WEATHER["function"]["description"]}
CALLS = [{"id": "a", **call(OSLO)}, {"id": "b", **call(ROME)}]


def result(call_id, value):
    return {"role": "tool", "tool_call_id": call_id, "content": json.dumps(value)}


def plain(*results):
    asked = [{"role": "system", "content": "Be brief."}, user("Oslo or Rome?")]
    calling = assistant("Looking.", reasoning_content="Ask both.", tool_calls=CALLS)
    return {"messages": [*asked, calling, *results, assistant("Rome.")], "tools": [WEATHER]}


ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{**NAMED, "input_schema": SCHEMA}],
    "messages": [
        user("Oslo or Rome?"),
        assistant(
            [
                {"type": "thinking", "thinking": "Ask both.", "signature": "x"},
                {"type": "text", "text": "Looking."},
                {"type": "tool_use", "id": "a", "name": "weather", "input": OSLO},
                {"type": "tool_use", "id": "b", "name": "weather", "input": ROME},
            ]
        ),
        user(
            [
                {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": json.dumps(SUN)}]},
                {"type": "tool_result", "tool_use_id": "a", "content": json.dumps(RAIN)},
            ]
        ),
        assistant([{"type": "text", "text": "Rome."}]),
    ],
}
BEDROCK = {
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {"tools": [{"toolSpec": {**NAMED, "inputSchema": {"json": SCHEMA}}}]},
    "messages": [
        user([{"text": "Oslo or Rome?"}]),
        assistant(
            [
                {"reasoningContent": {"reasoningText": {"text": "Ask both."}}},
                {"text": "Looking."},
                {"toolUse": {"toolUseId": "a", "name": "weather", "input": OSLO}},
                {"toolUse": {"toolUseId": "b", "name": "weather", "input": ROME}},
            ]
        ),
        user(
            [{"toolResult": {"toolUseId": key, "content": [{"json": sky}]}} for key, sky in (("b", SUN), ("a", RAIN))]
        ),
        assistant([{"text": "Rome."}]),
    ],
}
VERTEX = {
    "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": [WEATHER["function"]]}],
    "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
    "contents": [
        {"role": "user", "parts": [{"text": "Oslo or Rome?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Ask both.", "thought": True},
                {"text": "Looking."},
                *({"functionCall": {"name": "weather", "args": city}} for city in (OSLO, ROME)),
            ],
        },
        {"parts": [{"functionResponse": {"name": "weather", "response": sky}} for sky in (RAIN, SUN)]},
        {"role": "model", "parts": ["Rome."]},
    ],
}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Oslo or Rome?"}]},
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Ask both."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
    {"type": "function_call", "id": "1", "call_id": "a", "name": "weather", "arguments": json.dumps(OSLO)},
    {"type": "function_call", "id": "2", "call_id": "b", "name": "weather", "arguments": json.dumps(ROME)},
    {"type": "function_call_output", "call_id": "b", "output": json.dumps(SUN)},
    {"type": "function_call_output", "call_id": "a", "output": json.dumps(RAIN)},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Rome.", "annotations": []}]},
]
REQUEST = {"instructions": "Be brief.", "tools": [{"type": "function", **WEATHER["function"]}]}
ROWS = {
    "results in another order": plain(result("b", SUN), result("a", RAIN)),
    "anthropic": ANTHROPIC,
    "bedrock": BEDROCK,
    "vertex": VERTEX,
    "responses": {**REQUEST, "input": ITEMS},
    "responses with output": {**REQUEST, "input": "Oslo or Rome?", "output": ITEMS[1:], "reasoning": {"effort": "low"}},
}


@pytest.mark.parametrize("name", ROWS)
def test_a_vendors_row_is_read_from_the_path_alone(model, tmp_path, name):
    path = write_rows(tmp_path / "rows.jsonl", [plain(result("a", RAIN), result("b", SUN)), ROWS[name]])
    expected, found = decoded(prepare(model, path, "tokenizer.chat_template=chatml"))
    assert found == expected
    assert json.dumps(WEATHER) in found[0] and found[0].index("rain") < found[0].index("sun")


@pytest.mark.parametrize("ids", [["b"], ["a", "c"], ["a", "a"]])
def test_results_that_do_not_pair_with_their_calls_are_refused(model, tmp_path, ids):
    path = write_rows(tmp_path / "rows.jsonl", [plain(*(result(key, SUN) for key in ids))])
    assert "Give each call one result" in refusal(model, path, "tokenizer.chat_template=chatml")


@given(st.permutations("abcde"), st.sampled_from(["tool_call_id", "name"]))
def test_results_follow_the_order_of_their_calls(order, key):
    calls = [{"id": name, **call({}, name)} for name in "abcde"]
    results = [{"role": "tool", key: name, "content": name} for name in order]
    read = read_messages([user("Q"), assistant("", tool_calls=calls), *results])
    assert "".join(message["content"] for message in read[2:]) == "abcde"


def test_an_unknown_item_is_refused(model, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"input": [*ITEMS, {"type": "web_search_call"}]}])
    assert "'web_search_call'} is not known" in refusal(model, path)


def test_a_pair_may_have_a_system_prompt_in_blocks_and_sides_as_python_prints_them():
    sides = {side: repr([user("Q"), assistant(side)]) for side in ("chosen", "rejected")}
    reader = PairReader(RowsConfig(), None, Notes())
    pair = reader.read(Place(0, 1), {"system": [{"text": "S"}], **sides})
    assert [[turn["content"] for turn in side.messages] for side in pair.sides] == [["S", "Q", each] for each in sides]
    with pytest.raises(RowError, match="'images'"):
        reader.read(Place(0, 2), {"images": ["a.png"], **sides})


def test_a_prompt_file_takes_vendors_rows_and_bad_answers_but_no_images_without_a_tower():
    reader = _PromptReader(DatasetConfig(), None)
    vertex = {"contents": [{"role": "user", "parts": [{"text": "Q"}]}]}
    for row in (vertex, {"prompt": "Q", "completion": "A", "label": False}, {"question": "Q", "answers": ["A", "B"]}):
        assert reader.read(Place(0, 1), row).messages == [user("Q")]
    for column in ("prompt", "text"):
        row = {column: "Q", "image": "a.png"}
        with pytest.raises(RowError, match="'image'"):
            reader.read(Place(0, 1), row)
        assert _PromptReader(DatasetConfig(columns=["prompt"]), None).read(Place(0, 1), row).messages == [user("Q")]
