"""Rows of each shape become the same conversations."""

import json
import re
import shlex

import pytest

from tests.data.helpers import WEATHER, answers, assistant, call, chatml, decoded, prepare, refusal, user, write_rows

ONE = chatml(("Q", "A"))


@pytest.fixture
def rows(tmp_path):
    return lambda *rows: write_rows(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [user("Q"), assistant("A")], "prompt": "Q"}, ONE),
        ([user("Q"), assistant("A")], ONE),
        ({"Messages": json.dumps([user("Q"), assistant("A")])}, ONE),
        ({"messages": repr([user("Q"), assistant("A")])}, ONE),
        ({"prompt": json.dumps([user("Q")]), "completion": repr([assistant("A")])}, ONE),
        ({"prompt": json.dumps([user("Q")]), "completion": "A"}, chatml((json.dumps([user("Q")]), "A"))),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "value": "A"}])]}, ONE),
        (
            {"messages": [{"role": "developer", "content": "S"}, user("Q"), assistant("A")]},
            chatml(("Q", "A"), system="S"),
        ),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ONE),
        ({"conversation": [{"from": "User", "value": "Q"}, {"from": "Model", "value": "A"}], "system": ""}, ONE),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, ONE),
        ({"instruction": "Q", "input": "I", "output": "A", "system": "S"}, chatml(("Q\n\nI", "A"), system="S")),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, chatml(("q", "a"), ("Q", "A"))),
        ({"question": "Q", "context": "C", "answer": "A"}, chatml(("Q\n\nC", "A"))),
        ({"prompt": "Q", "completion": "A"}, ONE),
        ({"input": "Q", "target": "A"}, ONE),
        ({"Problem ": "Q", "SOLUTION": "A"}, ONE),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, ONE),
        ({"query": "Q", "response": 42}, chatml(("Q", "42"))),
        ({"query": "Q", "response": 0}, chatml(("Q", "0"))),
        ({"query": "Q", "response": False}, chatml(("Q", "false"))),
        (
            {"query": "Q", "response": {"city": "Tromsø", "role": "user"}},
            chatml(("Q", '{"city": "Tromsø", "role": "user"}')),
        ),
        ({"query": "Q", "response": [{"type": "text", "at": 1}]}, chatml(("Q", '[{"type": "text", "at": 1}]'))),
        ({"query": [{"type": "text", "text": "Q"}], "response": [{"type": "text", "text": "A"}]}, ONE),
        ({"text": "Words", "url": "u"}, ("Words<|im_end|>", ["ords<|im_end|>"])),
    ],
)
def test_shapes_are_detected(model, rows, row, expected):
    assert decoded(prepare(model, rows(row, row))) == [expected] * 2


def test_a_lone_conversation_is_not_taken_for_a_column(model, rows):
    turns = [{"Role": "user", "Content": "Q"}, {"Role": "assistant", "Content": "A"}]
    assert decoded(prepare(model, rows({"messages": turns}))) == [ONE]


def test_answers_in_a_prompt_are_context_only(model, rows):
    row = {"prompt": [user("q"), assistant("a"), user("Q")], "completion": "A"}
    assert decoded(prepare(model, rows(row))) == [(chatml(("q", "a"), ("Q", "A"))[0], ["A<|im_end|>"])]


@pytest.mark.parametrize("key", ["weight", "train", "training", "loss", "masked"])
def test_each_trainers_mark_keeps_a_turn_as_context(model, rows, key):
    off, on = ({key: trained != (key == "masked")} for trained in (False, True))
    path = rows({"messages": [user("q"), assistant("a", **off), user("Q"), assistant("A", **on)]})
    assert answers(prepare(model, path)) == ["A<|im_end|>"]


def test_a_calls_weight_is_not_lost_when_it_joins_the_words_before_it(model, rows):
    made = {"role": "function_call", "content": json.dumps(call({})["function"]), "weight": 0}
    assert "need the same weight" in refusal(model, rows({"messages": [user("Q"), assistant("A"), made]}))


def test_an_answer_trained_as_json_and_a_mix_of_shapes_are_announced(model, rows, said):
    prepare(model, rows({"question": "Q", "answer": {"text": ["A"]}}, {"text": "Words"}))
    assert "1 row: the answer is a list or an object" in said.text and "and text (text)" in said.text


def test_every_spelling_of_a_tool_call_gives_the_same_tokens(model, rows):
    made = call({"city": "Oslo"})["function"]
    result = {"role": "tool", "content": "rain"}
    spellings = [
        {"messages": [user("Q"), assistant(None, tool_calls=[call(made["arguments"])]), result], "tools": [WEATHER]},
        {"messages": [user("Q"), assistant("", function_call=made), result], "functions": [WEATHER["function"]]},
        {
            "messages": [user("Q"), assistant([{"type": "tool_call", "value": json.dumps(made)}]), result],
            "tools": json.dumps([WEATHER]),
        },
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": json.dumps(made)},
                {"from": "observation", "value": "rain"},
            ],
            "tools": json.dumps([WEATHER["function"]]),
        },
    ]
    first, *others = decoded(prepare(model, rows(*spellings), "tokenizer.chat_template=chatml"))
    assert first[1] == [f"<tool_call>\n{json.dumps(made)}\n</tool_call><|im_end|>"]
    assert json.dumps(WEATHER) in first[0] and others == [first] * 3


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"id": 1, "Ticket body": "Q", "team's name": "A"}, "not a shape that we know"),
        ({"id": 1, "turns": [user("Q"), assistant("A")]}, "not a shape that we know"),
        ({"data": [user("Q"), assistant("A")]}, "not a shape that we know"),
        ({"messages": [user("Q")], "response": "A"}, "ends with the user"),
        ({"user": "ana", "question": "Q", "answer": "A"}, "Both 'question' and 'user'"),
        ({"text": "Q", "label": "A"}, "ambiguous"),
        ({"text": "Q", "emotion": "A"}, "ambiguous"),
        ({"Text": "Q", "response": "A"}, "ambiguous"),
        ({"question": "Q", "text": "A"}, "ambiguous"),
        ({"problem": "Q", "solution": "7", "answer": "A"}, "Both 'answer' and 'solution'"),
        ({"conversations": [user("Q")], "chosen": assistant("A"), "rejected": assistant("B")}, "preference pair"),
        ({"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]}, "preference pair"),
    ],
)
def test_the_column_map_in_a_refusal_works_when_pasted(model, rows, row, named):
    message = refusal(model, rows(row))
    assert named in message
    [override] = shlex.split(re.search(r"dataset\.column_map='.*'", message)[0])
    assert decoded(prepare(model, rows(row), override)) == [ONE]


def test_format_text_settles_a_labelled_text_and_reports_the_label(model, rows, said):
    assert answers(prepare(model, rows({"text": "Hello", "label": 1}), "dataset.format=text")) == ["ello<|im_end|>"]
    assert "columns not used" in said.text and "'label'" in said.text


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("column_map={prompt: questoin}", "Did you mean question?"),
        ("column_map={system: rules}", "no row has the column 'rules'"),
        ("column_map={ticket: prompt}", "{our_name: your_column}"),
        ("column_map={question: prompt, answer: completion}", "{our_name: your_column}"),
        ("column_map={text: question, completion: answer}", "does not fit one shape"),
        ("column_map={prompt: question, completion: question}", "one column twice"),
        ("format=messages", "not those of dataset.format=messages"),
    ],
)
def test_a_wrong_map_or_format_is_refused(model, rows, override, named):
    assert named in refusal(model, rows({"question": "Q", "answer": "A"}), f"dataset.{override}")


@pytest.mark.parametrize(
    ("turn", "named"),
    [
        ({"role": "narrator", "content": "A"}, "the role 'narrator' is not known"),
        ({"content": "A"}, "no role"),
        ({"role": "assistant", "contnet": "A"}, "content is missing or null"),
        ("A", "not an object"),
        (assistant("A", weight=0.5), "weight is 0.5"),
        (assistant([{"type": "image_url", "image_url": {}}]), "who can only write text"),
        (assistant([{"video": {"format": "mp4"}}]), "'video'"),
        ({"role": "user", "parts": [{"text": "Q"}, {"fileData": {"fileUri": "a.png"}}]}, "'fileData'"),
        (user("Q", images=["a.png"]), "no vision tower"),
        (assistant([{"type": "cafe"}]), "is not known"),
        (assistant([{"text": "A"}, {"citationsContent": {}}]), "is not known"),
        (assistant("", tool_calls=[call("{city")]), "arguments is not valid JSON"),
        (assistant("", tool_calls=[{"arguments": {}}]), "has no name"),
    ],
)
def test_a_broken_message_is_named(model, rows, turn, named):
    message = refusal(model, rows({"messages": [user("Q"), turn]}))
    assert "line 1: Message 2" in message and named in message


def pasted_from(message, key):
    [override] = shlex.split(re.search(rf"dataset\.{key}='.*'", message)[0])
    return override


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "Q", "completion": "A", "label": False}, "label"),
        ({"prompt": "Q", "completion": "A", "Label": "FALSE"}, "Label"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "label"),
        ({"messages": [user("Q"), assistant("A")], "kto_tag": False}, "kto_tag"),
        ({"messages": [user("Q"), assistant("A")], "images": ["a.png"]}, "images"),
        ({"the prompt": "Q", "prompt": "Q", "answer": "A", "Audio": {"path": "a.wav"}}, "Audio"),
    ],
)
def test_a_bad_answer_or_an_unseen_image_is_refused_until_its_column_is_left_out(model, rows, row, column):
    message = refusal(model, rows(row))
    assert "line 1" in message and repr(column) in message
    assert decoded(prepare(model, rows(row), pasted_from(message, "columns"))) == [ONE]


def test_good_answers_and_rows_without_images_are_trained(model, rows):
    path = rows({"q": "Q", "a": "A", "label": True, "images": []}, {"q": "<image>", "a": "A", "image": None})
    assert decoded(prepare(model, path)) == [ONE, chatml(("<image>", "A"))]
    path = rows({"text": "Q", "label": 0, "label_text": "A"})
    assert decoded(prepare(model, path, "dataset.column_map={prompt: text, completion: label_text}")) == [ONE]


def test_an_image_file_in_any_column_is_refused_where_the_text_has_a_place_for_it(model, rows):
    assert "'scan'" in refusal(model, rows({"q": "<image>Q", "a": "A", "scan": "pages/1.PNG"}))
    assert decoded(prepare(model, rows({"q": "Q", "a": "A", "scan": "pages/1.PNG"}))) == [ONE]


def test_several_answers_are_trained_as_one_only_when_asked(model, rows):
    path = rows({"question": "Q", "answers": ["A", "B"]})
    message = refusal(model, path)
    assert "several answers" in message
    assert answers(prepare(model, path, pasted_from(message, "column_map"))) == ['["A", "B"]<|im_end|>']


def test_an_endless_conversation_is_refused(model, rows):
    assert "more than 2,000 messages" in refusal(model, rows({"messages": [user("Q"), assistant("A")] * 20_000}))


def test_empty_turns_are_reported_and_an_empty_answer_is_not_trained(model, rows, said):
    path = rows({"messages": [user("Q"), assistant(""), user(""), assistant("A")]})
    assert answers(prepare(model, path)) == ["A<|im_end|>"]
    assert "an assistant turn is empty" in said.text and "a user's turn is empty" in said.text


def test_the_system_prompt_replaces_a_rows_own_and_says_so(model, rows, said):
    path = rows({"q": "Q", "a": "A"}, {"q": "Q", "a": "A", "system": "old"})
    assert decoded(prepare(model, path, "dataset.system_prompt=new")) == [chatml(("Q", "A"), system="new")] * 2
    assert "1 row: system message replaced" in said.text
    assert "dataset.system_prompt" in refusal(model, rows({"text": "Words"}), "dataset.system_prompt=new")


def test_rows_that_train_nothing_or_are_cut_are_counted_with_their_lines(model, rows, said):
    path = rows(
        {"q": "Q", "a": "A"},
        {"q": "Q", "a": " "},
        {"messages": [user("Q")]},
        {"q": "Q" * 50, "a": "A"},
        {"q": "Q", "a": "A" * 50},
        {"messages": [user("Q"), assistant("A", weight=0)]},
    )
    data = prepare(model, path, "tokenizer.max_seq_len=30")
    assert answers(data) == ["A<|im_end|>", "A" * 10]
    assert re.search(r"3 rows: nothing to train.*lines 2, 3, 6\)", said.text)
    assert re.search(r"1 row: no answer within.*line 4\)", said.text)
    assert re.search(r"1 row: truncated.*line 5\)", said.text)
    counts = data.inputs["train"][0]
    assert (counts["rows_read"], counts["rows"], counts["rows_truncated"], counts["rows_with_nothing_to_train"]) == (
        6,
        2,
        1,
        4,
    )


def test_a_set_with_nothing_to_train_names_the_key_that_caused_it(model, rows):
    message = refusal(model, rows({"q": "Q" * 50, "a": "A"}), "tokenizer.max_seq_len=30")
    assert message.startswith("tokenizer.max_seq_len is 30") and "nothing to train" in message
    message = refusal(model, rows({"messages": [user("Q")]}))
    assert message.startswith("dataset.path is") and "nothing to train" in message
