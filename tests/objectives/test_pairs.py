"""Preference rows of every usual shape, and what is left out of them."""

import csv
import json
import logging
import re
import shlex

import pytest
from rich.console import Console

from tests.data.helpers import (
    assistant,
    chatml,
    config_of,
    decoded,
    make_tokenizer,
    refusal,
    source_of,
    tokenizer_for,
    user,
    write_rows,
)
from tests.support.tiny import public_data
from tuner.data import inspection, prepare_pairs
from tuner.errors import UserError

PAIR = [chatml(("Q", "good")), chatml(("Q", "bad"))]
SIDES = {"chosen": "good", "rejected": "bad"}
TURNS = {side: [assistant(text)] for side, text in SIDES.items()}
WHOLE = {side: [user("Q"), assistant(text)] for side, text in SIDES.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def read(model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tuner")

    def pairs(rows, *overrides, model=model):
        path = write_rows(tmp_path / "pairs.jsonl", rows) if isinstance(rows, list) else rows
        return prepare_pairs(config_of(model, path, *overrides), source_of(model))

    return pairs


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", **SIDES},
        {"prompt": [user("Q")], **TURNS},
        {"prompt": [user("Q")], **WHOLE},
        WHOLE,
        {"prompt": "Q", "prompt_id": "7", **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 9},
        {"system": "", "question": "Q", **SIDES},
        {"instruction": "Q", "input": "", **SIDES},
        {"conversations": [{"from": "human", "value": "Q"}]}
        | {k: {"from": "gpt", "value": v} for k, v in SIDES.items()},
        {side: f"\n\nHuman: Q\n\nAssistant: {text}" for side, text in SIDES.items()},
        {"input": {"messages": [user("Q")]}, "preferred_output": TURNS["chosen"], "non_preferred_output": "bad"},
        {"question": "Q", "response_j": "good", "response_k": "bad"},
    ],
)
def test_the_usual_shapes_give_the_same_pair(read, row):
    data = read([row])
    assert decoded(data) == PAIR and len(data.splits["train"]) == 1


def test_a_prompt_that_the_conversations_lack_is_reported(read, caplog):
    assert decoded(read([{"prompt": "Q", **WHOLE}, {"prompt": "other", **WHOLE}])) == PAIR * 2
    assert re.search(r"1 row: columns not used.*'prompt'.*line 2", caplog.text)


def test_a_table_of_pairs_with_messages_in_its_cells(read, tmp_path):
    with (tmp_path / "pairs.tsv").open("w", newline="") as file:
        rows = [["Preferences"], ["Chosen", "Rejected"], [json.dumps(side) for side in WHOLE.values()]]
        csv.writer(file, delimiter="\t").writerows(rows)
    assert decoded(read(tmp_path / "pairs.tsv")) == PAIR


def test_shared_turns_are_the_prompt_and_every_answer_after_them_is_trained(read):
    shared = [user("Q1"), assistant("A1"), user("Q2")]
    row = {
        "chosen": [*shared, assistant("good"), user("Q3"), assistant("fine")],
        "rejected": [*shared, assistant("bad")],
    }
    chosen, rejected = decoded(read([row | {"system": "S"}]))
    assert chosen == (
        chatml(("Q1", "A1"), ("Q2", "good"), ("Q3", "fine"), system="S")[0],
        ["good<|im_end|>", "fine<|im_end|>"],
    )
    assert rejected == (chatml(("Q1", "A1"), ("Q2", "bad"), system="S")[0], ["bad<|im_end|>"])


def test_a_template_that_rewrites_earlier_turns_still_gives_two_sequences(read, tmp_path):
    prompt = [user("Q1"), assistant("A1", reasoning_content="R"), user("Q2")]
    data = read([{"prompt": prompt, **SIDES}], model=tokenizer_for(tmp_path / "qwen3", "qwen3"))
    assert [answer.split()[-1] for _, [answer] in decoded(data)] == ["good<|im_end|>", "bad<|im_end|>"]


def test_both_sides_fit_the_limit_and_pairs_with_nothing_to_compare_are_counted(read, caplog):
    rows = [
        {"prompt": "Q", "chosen": "y" * 50, "rejected": "n" * 60},
        {"prompt": "Q", "chosen": "same", "rejected": "same"},
        {"prompt": "Q", "chosen": "x" * 40 + "y", "rejected": "x" * 40 + "n"},
        {"prompt": "Q" * 40, **SIDES},
        {"prompt": "Q", "chosen": "good", "rejected": ""},
    ]
    data = read(rows, "tokenizer.max_seq_len=30")
    assert [(len(s.tokens), s.loss_mask.sum()) for s in data.splits["train"].row(0).sequences] == [(30, 10)] * 2
    assert data.inputs["train"][0]["rows"] == 1 and data.inputs["train"][0]["rows_with_nothing_to_train"] == 4
    for line, note in enumerate(["truncated", "identical, so", "identical within", "no answer within", "nothing"], 1):
        assert re.search(f"1 row: .*{note}.*line {line}\\)", caplog.text), note
    with pytest.raises(UserError, match="no pair whose two answers differ"):
        read(rows[1:3], "tokenizer.max_seq_len=30")


def test_pairs_with_one_prompt_are_held_out_together(read):
    rows = [{"prompt": f"Q{index // 3}", "chosen": f"A{index}", "rejected": "bad"} for index in range(60)]
    data = read(rows, "dataset_val.fraction=0.3")
    train, val = ({text.split("<|im_end|>")[0] for text, _ in decoded(data, name)} for name in ("train", "val"))
    assert val and not train & val and len(data.splits["val"]) == 3 * len(val)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": WHOLE["chosen"]}, "needs a chosen and a rejected answer.*\n.*full_finetune_distributed"),
        ({"prompt": "Q", "chosen": "good", "rejected": None}, "'rejected' is null"),
        ({"chosen": WHOLE["chosen"], "rejected": [user("other"), assistant("bad")]}, "need the same prompt"),
        ({"chosen": WHOLE["chosen"], "rejected": [user("Q")]}, "has no answer"),
    ],
)
def test_a_row_that_is_no_pair_is_refused_with_its_line(read, row, message):
    with pytest.raises(UserError, match=f"pairs.jsonl, line 1: .*{message}"):
        read([row])


def test_the_column_map_in_a_refusal_works_when_pasted(read):
    row = {"task": "Q", **SIDES}
    with pytest.raises(UserError, match="has no prompt") as refused:
        read([row])
    [override] = shlex.split(re.search(r"dataset\.column_map='.*'", str(refused.value))[0])
    assert decoded(read([row], override)) == PAIR
    assert (
        decoded(read([{"q": "Q", "up": "good", "down": "bad"}], "dataset.column_map={chosen: up, rejected: down}"))
        == PAIR
    )


def test_supervised_training_refuses_pairs_even_once_they_are_cached(read, model, tmp_path):
    read([{"prompt": "Q", **SIDES}])
    assert "run the recipe dpo" in refusal(model, tmp_path / "pairs.jsonl")


def test_the_report_names_the_sides(read, capsys):
    data = read([{"prompt": "Q", **SIDES}])
    assert [json.loads(line)["side"] for line in inspection.json_lines(data, None)] == ["chosen", "rejected"]
    inspection.print_report(data, 1, Console(soft_wrap=True, color_system=None))
    assert re.search(r"1 pair, .*line 1, chosen.*\[\[good.*line 1, rejected.*\[\[bad", capsys.readouterr().out, re.S)


def test_the_public_sample_trains_each_sides_last_answer_alone(read):
    path = public_data("samples/dpo_en_demo.json")
    rows = json.loads(path.read_text())[:40]
    found = decoded(read(path, "dataset.split=train[:40]", "tokenizer.max_seq_len=20000"))
    assert [answers for _, answers in found] == [[f"{row[side]['value']}<|im_end|>"] for row in rows for side in SIDES]
    assert any(len(row["conversations"]) > 2 for row in rows)
