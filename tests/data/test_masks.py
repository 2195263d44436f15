"""What is trained: each assistant turn's content and the token that ends it."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, processors

from tests.data.helpers import (
    WEATHER,
    answers,
    assistant,
    call,
    chatml,
    decoded,
    make_tokenizer,
    prepare,
    refusal,
    sequences,
    tokenizer_for,
    trl_template,
    user,
    write_chats,
    write_rows,
)
from tests.support.tiny import public_data

TWO_TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
SYSTEM = {"role": "system", "content": "Be brief."}
NO_THOUGHT = "<think>\n\n</think>\n\n"
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
SEARCH = assistant("Let me search for that.", tool_calls=[call({"query": "rain"}, "search")])


def tool_turns(*calls, **fields):
    result = {"role": "tool", "content": "rain"}
    return [user("Q1"), assistant("", tool_calls=list(calls), **fields), result, assistant("A2")]


@pytest.fixture
def rows(tmp_path):
    return lambda *conversations, **columns: write_chats(tmp_path / "rows.jsonl", *conversations, **columns)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *[(name, "{}<|eot_id|>") for name in ("llama3", "llama3_1", "llama3_1_v2", "llama3_2")],
        *[(name, "{}<|im_end|>") for name in ("qwen2_5", "phi4", "smollm2")],
        *[(name, "{}<|end|>") for name in ("phi3", "phi3_5", "phi4_mini")],
        ("qwen3", NO_THOUGHT + "{}<|im_end|>"),
        ("gemma", "{}<end_of_turn>"),
        ("gemma3", "{}<end_of_turn>"),
        ("mistral", " {}</s>"),
        ("mistral_v3", "{}</s>"),
    ],
)
def test_each_family(tmp_path, rows, name, form):
    opening = [] if name in ("gemma", "mistral_v3") else [SYSTEM]
    data = prepare(tokenizer_for(tmp_path, name), rows(opening + TWO_TURNS))
    assert answers(data) == [form.format("A1"), form.format("A2")]
    assert all(text.count("<s>") <= 1 for text, _ in decoded(data))


@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, '{"city":"Oslo"}'])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3_1", ['{"name": "weather", "parameters": {"city": "Oslo"}}<|eot_id|>', "A2<|eot_id|>"]),
        ("llama3_2", ['{"name": "weather", "parameters": {"city": "Oslo"}}<|eot_id|>', "A2<|eot_id|>"]),
        ("qwen2_5", [HERMES_CALL, "A2<|im_end|>"]),
        ("qwen3", [NO_THOUGHT + HERMES_CALL, NO_THOUGHT + "A2<|im_end|>"]),
        ("mistral_medium_3_5", ['[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>', "A2</s>"]),
    ],
)
def test_tool_calls_are_trained_and_results_are_not(tmp_path, rows, name, expected, arguments):
    data = prepare(tokenizer_for(tmp_path, name), rows(tool_turns(call(arguments)), tools=[WEATHER]))
    assert answers(data) == expected
    assert "The weather in a city" in decoded(data)[-1][0] and "rain" in decoded(data)[-1][0]


def test_a_template_that_wants_arguments_as_text_gets_them(tmp_path, rows, said):
    data = prepare(tokenizer_for(tmp_path, "deepseekv3_v5"), rows(tool_turns(call({"city": "Oslo"})), tools=[WEATHER]))
    assert '>{"city": "Oslo"}<' in answers(data)[0]
    assert "not the list of tools" in said.text


def test_a_template_that_wants_call_ids_gets_them(tmp_path, rows):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}"
        "{{ raise_exception('bad id') if c.id is undefined or c.id | length != 9 }}{{ c.id }}{{ c.function | tojson }}"
        "{% endfor %}<|im_end|>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    [(text, trained)] = decoded(prepare(make_tokenizer(tmp_path, template), rows(tool_turns(call({})))))
    assert f"rain{trained[0][:9]}" in text


def test_a_turn_is_trained_with_the_reasoning_that_later_turns_drop(tmp_path, rows, said):
    turns = [user("Q1"), assistant("A1", reasoning="R1"), user("Q2"), assistant("<think>R2</think>A2")]
    data = prepare(tokenizer_for(tmp_path, "qwen3"), rows(turns))
    first, second = "<think>\nR1\n</think>\n\nA1", "<think>\nR2\n</think>\n\nA2"
    assert decoded(data) == [chatml(("Q1", first)), (chatml(("Q1", "A1"), ("Q2", second))[0], [second + "<|im_end|>"])]
    assert len(data.splits["train"]) == 1 and "several sequences" in said.text


def test_a_template_that_moves_the_system_message_trains_each_turn_in_its_own_prompt(tmp_path, rows):
    # As Mistral 7B v0.3 does: the system message goes into the last message, and only if that is the user's.
    template = (
        "{% set system = messages[0].content if messages[0].role == 'system' %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "[INST] {{ system + '|' if loop.last and system }}{{ m.content }}[/INST]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    assert decoded(prepare(make_tokenizer(tmp_path, template), rows([SYSTEM, *TWO_TURNS]))) == [
        ("[INST] Be brief.|Q1[/INST] A1<|im_end|>", [" A1<|im_end|>"]),
        ("[INST] Q1[/INST] A1<|im_end|>[INST] Be brief.|Q2[/INST] A2<|im_end|>", [" A2<|im_end|>"]),
    ]


def test_reasoning_that_the_template_strips_is_trained_all_the_same(tmp_path, rows):
    data = prepare(tokenizer_for(tmp_path, "deepseek_r1_distill"), rows([user("Q"), assistant("<think>\nR</think>A")]))
    [(text, [answer])] = decoded(data)
    assert answer.startswith("R</think>A<") and text.endswith(f"><think>\n{answer}")


def test_stripped_reasoning_is_trained_even_where_its_words_occur_elsewhere(tmp_path, rows):
    turns = [user("Q"), assistant("<think>\nParis</think>Paris")]
    [answer] = answers(prepare(tokenizer_for(tmp_path, "deepseek_r1_distill"), rows(turns)))
    assert answer.startswith("Paris</think>Paris<")


def test_reasoning_goes_inline_where_the_template_has_no_place_for_it(model, rows, said):
    path = rows([user("Q"), assistant("A", reasoning_content="R")])
    assert decoded(prepare(model, path)) == [chatml(("Q", "<think>\nR\n</think>\n\nA"))]
    assert "inside <think> tags" in said.text
    assert decoded(prepare(model, path, "dataset.drop_reasoning=true")) == [chatml(("Q", "A"))]


@pytest.mark.parametrize(
    ("name", "turns", "named"),
    [
        ("smollm2", tool_turns(call({})), "tool calls, which the chat template would leave out"),
        ("llama3_1", tool_turns(call({}), reasoning="R"), "leaves out the reasoning of message 2"),
        ("llama3_1", [user("Q"), assistant("Let me see.", tool_calls=[call({})])], "the text 'Let me see.'"),
        ("llama3_1", tool_turns(call({}), call({})), "single tool-calls"),
        ("gptoss", tool_turns(call({}), call({"city": "Rome"})), "a call of the tool weather"),
        ("deepseek_r1_distill", [user("Q"), SEARCH], "a call of the tool search"),
        ("llama3_1", [user("Q"), assistant("weather", tool_calls=[call({})])], "the text 'weather'"),
        ("gptoss", tool_turns(call({"like": "weather"}), call({})), "a call of the tool weather"),
        ("gemma4", [user("Q"), assistant("Paris", reasoning="Paris")], "leaves out the reasoning"),
        ("gptoss", [*TWO_TURNS[:3], {"role": "system", "content": "Q1"}, assistant("A")], "leaves out message 4"),
        ("gemma4", [user("Q"), assistant("A", reasoning="R")], "dataset.drop_reasoning=true"),
        ("gemma", [SYSTEM, *TWO_TURNS], "system message, and the chat template has no place"),
        ("gemma3", [user("Q"), user("Q"), assistant("A")], "roles must alternate"),
    ],
)
def test_what_a_template_would_lose_is_refused_by_name(tmp_path, rows, name, turns, named):
    message = refusal(tokenizer_for(tmp_path, name), rows(TWO_TURNS, turns))
    assert "rows.jsonl, line 2" in message and named in message


TEXT = st.lists(
    st.sampled_from(
        ["a", "é", "😀", " ", "\n", "assistant", "<|im_end|>", "<|im_start|>", "probeAnswer", "{{ x }}", "<"]
    ),
    max_size=6,
).map(lambda pieces: "".join([*pieces[:3], "w", *pieces[3:]]))


@given(st.lists(st.tuples(TEXT, TEXT, st.booleans()), max_size=3), TEXT, TEXT)
def test_any_conversation_trains_exactly_its_weighted_answers(model, tmp_path_factory, earlier, question, answer):
    exchanges = [*earlier, (question, answer, True)]
    turns = [turn for q, a, trained in exchanges for turn in (user(q), assistant(a, weight=int(trained)))]
    [(text, found)] = decoded(prepare(model, write_chats(tmp_path_factory.mktemp("any") / "rows.jsonl", turns)))
    exchanges = [(q, re.sub(r"(<\|im_end\|>\s*)+\Z", "", a), trained) for q, a, trained in exchanges]
    assert text == chatml(*[(q, a) for q, a, _ in exchanges])[0]
    assert found == [f"{a}<|im_end|>" for _, a, trained in exchanges if trained]


def test_turns_may_open_with_the_assistant_repeat_it_or_end_with_the_user(model, rows):
    [(text, trained)] = decoded(
        prepare(model, rows([assistant("Hi"), user("Q"), assistant("A"), assistant("B"), user("Z")]))
    )
    assert trained == ["Hi<|im_end|>", "A<|im_end|>", "B<|im_end|>"] and text.endswith("Z<|im_end|>\n")


def test_train_on_input_trains_all_but_the_first_token_and_withheld_turns(model, rows):
    turns = [user("Q1"), assistant("A1", weight=0), user("Q2"), assistant("A2")]
    [(text, trained)] = decoded(prepare(model, rows(turns), "dataset.train_on_input=true"))
    assert trained == text.removeprefix("<|im_start|>").split("A1<|im_end|>")


def test_a_template_with_no_terminator_ends_each_answer_with_end_of_text(tmp_path, rows):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    assert decoded(prepare(make_tokenizer(tmp_path, template), rows(TWO_TURNS))) == [
        ("user: Q1\nassistant: A1<|im_end|>", ["A1<|im_end|>"]),
        ("user: Q1\nassistant: A1\nuser: Q2\nassistant: A2<|im_end|>", ["A2<|im_end|>"]),
    ]


def test_a_header_that_swallows_white_space_is_not_trained(tmp_path, rows):
    model = make_tokenizer(tmp_path, trl_template("phi3"), pad_token="<|end|>")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.save(str(model / "tokenizer.json"))
    assert answers(prepare(model, rows([user("Q"), assistant("\n A B")]))) == ["A B<|end|>"]


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for m in messages %}\n{% endif %}", "not valid Jinja: line 2"),
        ("{{ messages[0].content }}", "does not show the user's words and then the assistant's"),
    ],
)
def test_an_unusable_template_is_refused_with_the_reason(tmp_path, rows, template, named):
    assert named in refusal(make_tokenizer(tmp_path, template), rows(TWO_TURNS))


def test_smollm2_gets_the_ids_of_its_tokenizer_json(smollm2, tmp_path):
    pairs = [("What is   12 + 30?", "It is   42.\n\n#### 42"), ("Ünïcode 😀?", "\nOui, 2024…")]
    path = write_rows(tmp_path / "rows.jsonl", [{"question": q, "answer": a} for q, a in pairs])
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    data = prepare(smollm2, path)
    assert [each.tokens.tolist() for each in sequences(data)] == [
        tokenizer.encode(chatml(pair, system=system)[0]).ids for pair in pairs
    ]
    assert [answer.strip() for answer in answers(data)] == [f"{a.strip()}<|im_end|>" for _, a in pairs]


@pytest.mark.parametrize("name", ["alpaca_en_demo.json", "c4_demo.jsonl"])
def test_public_files_train_from_their_path_alone(model, name):
    path = public_data(f"samples/{name}")
    data = prepare(model, path, max_positions=100_000)
    text = path.read_text("utf-8")
    if name.startswith("alpaca"):
        assert answers(data) == [row["output"] + "<|im_end|>" for row in json.loads(text)]
    else:
        assert [text for text, _ in decoded(data)] == [
            json.loads(line)["text"] + "<|im_end|>" for line in text.split("\n") if line
        ]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize(
    ("name", "turns", "calls"), [("glaive_toolcall_en_demo.json", 345, 73), ("reason_tool_use_demo_50.jsonl", 64, 44)]
)
def test_public_tool_files_train_every_turn_and_call(model, tmp_path, template, name, turns, calls):
    path = public_data(f"samples/{name}")
    trained = answers(prepare(tokenizer_for(tmp_path, template), path, max_positions=100_000))
    assert len(trained) == turns and sum(answer.count('<tool_call>\n{"name": "') for answer in trained) == calls
    assert "tool" in refusal(model, path) and "tokenizer.chat_template=chatml" in refusal(model, path)
