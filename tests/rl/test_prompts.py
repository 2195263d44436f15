"""Rows as prompts, the order of their steps, and the keys that go with them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuner
from tests.data.helpers import assistant, user, write_rows
from tuner.config import load_config
from tuner.data.row_order import Position, RowOrder
from tuner.errors import UserError
from tuner.evaluation.questions import read_questions
from tuner.launch.recipe_loader import check_bundled_job, with_recipe
from tuner.rl.prompt_rows import prompt_row

SYSTEM = {"role": "system", "content": "s"}
REWARDS = "grpo.rewards=[exact_match]"


@pytest.fixture
def prepare(tiny_model, tmp_path):
    def prepare(rows, *settings, read=tuner.prepare_prompts):
        path = rows if not isinstance(rows, list) else write_rows(tmp_path / "rows.jsonl", rows)
        settings += (REWARDS,) if read is tuner.prepare_prompts else ()
        cfg = load_config(None, [f"model.path={tiny_model}", f"dataset.path={path}", *settings])
        return cfg, read(cfg, tuner.find_model(cfg.model))

    return prepare


@pytest.mark.parametrize(
    ("row", "prompt", "columns"),
    [
        ({"prompt": "q"}, "q", {}),
        ({"text": "q", "label": False}, "q", {"label": False}),
        ({"question": "q", "answer": 7}, "q", {"answer": 7}),
        ({"prompt": [SYSTEM, user("q")], "solution": "a"}, [SYSTEM, user("q")], {"solution": "a", "answer": "a"}),
        (
            {"prompt": [user("q")], "question": "x", "input": [1], "answer": "a", "solution": "b"},
            [user("q")],
            {"question": "x", "input": [1], "answer": "a", "solution": "b"},
        ),
        ({"prompt": "q", "input": {"n": 1}}, "q", {"input": {"n": 1}}),
        ({"instruction": "q", "input": "i", "output": "a"}, "q\n\ni", {"input": "i", "output": "a", "answer": "a"}),
        ({"messages": [user("q"), assistant("a")], "id": 3}, [user("q")], {"id": 3, "answer": "a"}),
        ({"messages": [user("p"), assistant("b"), user("q")]}, [user("p"), assistant("b"), user("q")], {}),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            [user("q")],
            {"answer": "a"},
        ),
        ({"prompt": json.dumps([user("q")])}, [user("q")], {}),
        ({"prompt": "[1, 2]"}, "[1, 2]", {}),
    ],
)
def test_a_row_is_a_prompt_with_columns(row, prompt, columns, prepare, tiny_model):
    from transformers import AutoTokenizer

    found = prompt_row(prepare([row])[1].splits["train"], 0)
    assert (found.prompt, found.columns) == (prompt, columns)
    messages = [user(prompt)] if isinstance(prompt, str) else prompt
    asked = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(messages, add_generation_prompt=True)
    assert found.token_ids == asked["input_ids"] and found.where.endswith("rows.jsonl, line 1")


def test_keys_name_the_prompt_and_the_answer_and_leave_columns_out(prepare):
    settings = ("dataset.column_map={prompt: ask, answer: gold}", "dataset.columns=[level]", "dataset.system_prompt=s")
    found = prompt_row(prepare([{"ask": "q", "gold": 4, "level": 1, "secret": 2}], *settings)[1].splits["train"], 0)
    assert found.columns == {"gold": 4, "level": 1, "answer": "4"} and found.messages == [SYSTEM, user("q")]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"ask": "q"}, "column_map='{prompt: ask}'"),
        ({"question": "q", "problem": "p"}, "could be the prompt"),
        ({"prompt": " "}, "holds no prompt"),
        ({"messages": [assistant("a")]}, "holds no prompt"),
        ({"prompt": "q" * 600}, "tokenizer.max_seq_len"),
    ],
)
def test_a_row_without_a_usable_prompt_is_refused(row, words, prepare):
    with pytest.raises(UserError) as refusal:
        prepare([row])
    assert words in str(refusal.value)


def test_the_limits_that_a_prompt_shares_with_its_completion_are_named(prepare, caplog):
    """A prompt of one letter has 20 tokens, and the model takes 512."""
    rows = [{"prompt": "q"}, {"prompt": "q" * 600}]
    prepare(rows, "tokenizer.max_seq_len=30", "grpo.max_new_tokens=10")
    assert "completions are cut off" not in caplog.text
    prepare(rows, "tokenizer.max_seq_len=30", "grpo.max_new_tokens=11")
    assert "but tokenizer.max_seq_len is 30" in caplog.text and "cut off at 10 tokens" in caplog.text
    assert len(prepare(rows, "tokenizer.max_seq_len=9000")[1].splits["train"]) == 1
    assert "but the model takes 512 tokens" in caplog.text


def test_the_fingerprint_has_the_columns_but_not_their_order(prepare):
    rows = [{"prompt": "q", "a": 1, "b": 2}, {"b": 2, "a": 1, "prompt": "q"}, {"prompt": "q", "a": 1, "b": 3}]
    first, reordered, changed = (prepare([row])[1].fingerprint for row in rows)
    assert first == reordered != changed


def test_the_rows_that_supervised_training_holds_out_are_held_out_and_scored(prepare):
    rows = [{"question": f"q{index}", "answer": f"a{index}"} for index in range(30)]
    cfg, data = prepare(rows, "dataset_val.fraction=0.3")
    supervised = prepare(rows, "dataset_val.fraction=0.3", read=tuner.prepare_data)[1]
    (held_out,) = (each.examples.tolist() for each in data.splits["val"].selections)
    assert held_out == supervised.splits["val"].selections[0].examples.tolist() != []
    assert [each.expected["content"] for each in read_questions(cfg)] == [f"a{index}" for index in held_out]


def test_tune_data_shows_prompts_and_columns(command, tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "why?", "tests": [1, 2]}])
    shown = command("data", f"model.path={tiny_model}", f"dataset.path={rows}", REWARDS).out
    assert "why?<|im_end|>" in shown and "tests: [1, 2]" in shown and "trained" not in shown


class _Rows(list):
    """What the order asks of a split."""

    weight = 1.0
    selections = property(lambda self: [self])
    starts = (0,)
    image_store = None


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 3), st.booleans(), st.integers(1, 30))
def test_iterations_repeat_each_step_also_after_a_resume(rows, size, iterations, drop_last, stop):
    def order(*settings):
        return RowOrder(_Rows(range(rows)), load_config(None, ["model.path=m", *common, *settings]), size)

    def steps(order, first=1):
        return [order.rows_of(step) for step in range(first, order.total_steps + 1)]

    common = ["epochs=2", f"drop_last={drop_last}"]
    unbroken, resumed = (order(f"grpo.iterations={iterations}") for _ in range(2))
    expected = [each for each in steps(order()) for _ in range(iterations)]
    assert steps(unbroken) == expected
    stop = min(stop, len(expected))
    resumed.start_at(stop, Position(*unbroken.position_after(stop)))
    assert steps(resumed, stop + 1) == expected[stop:]
    assert resumed.iteration(stop + 1) == stop % iterations


def _job(*settings, recipe=None):
    cfg = with_recipe(recipe, load_config(None, ["model.path=m", "dataset.path=d", "output_dir=o", *settings]))
    check_bundled_job(cfg, 1)
    return cfg


def test_the_section_implies_the_recipe_and_its_defaults():
    assert (_job(REWARDS).recipe.name, _job(REWARDS).optimizer.lr) == ("grpo", 1e-6)
    assert _job(REWARDS, "lora.rank=8").optimizer.lr == 1e-5
    assert _job(REWARDS, "teacher.path=t").kd_ratio == 0.5
    assert _job("grpo.group_size=1", "teacher.path=t").kd_ratio == _job("teacher.path=t", recipe="grpo").kd_ratio == 1


@pytest.mark.parametrize(
    ("settings", "recipe", "words"),
    [
        ([], "grpo", "nothing to learn from"),
        ([REWARDS], "full_finetune_distributed", "samples no completions"),
        ([REWARDS], "dpo", "samples no completions"),
        ([REWARDS, "dpo.beta=0.2"], None, "a run has one loss"),
        ([REWARDS, "grpo.group_size=1"], None, "by comparing the completions"),
        ([REWARDS, "grpo.group_size=1", "teacher.path=t"], None, "kd_ratio=1 to only watch"),
        ([REWARDS, "grpo.reward_weights=[0]"], None, "every reward would be 0"),
        ([REWARDS, "grpo.tool_timeout=5"], None, "makes no calls"),
        ([REWARDS, "grpo.reward_weights=[1, 2]"], None, "one weight for each"),
        ([REWARDS, "grpo.max_turns=2"], None, "has one turn"),
        ([REWARDS, "grpo.loss=cispo", "grpo.clip=0.1"], None, "only limits how high"),
        ([REWARDS, "grpo.loss=cispo", "grpo.clip_high=0.28"], None, "every ratio starts at 1"),
        ([REWARDS, "grpo.timeout=soon"], None, "not a length of time"),
        ([REWARDS, "lora.dropout=0.1"], None, "without dropout"),
        ([REWARDS, "dataset.packed=true"], None, "never padded"),
        ([REWARDS, "temperature=0.7"], None, "grpo.temperature"),
        (["grpo.beta=0.1", "teacher.path=t", "kd_ratio=0.5"], None, "the teacher has the whole loss"),
        (["grpo.loss=gspo", "teacher.path=t"], None, "only applies to grpo.rewards"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(settings, recipe, words):
    with pytest.raises(UserError, match=words):
        _job(*settings, recipe=recipe)
