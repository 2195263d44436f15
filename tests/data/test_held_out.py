"""No held-out answer is trained in the context in which it is scored. The oracle reads the splits' own tokens."""

import random

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.helpers import (
    answers,
    assistant,
    config_of,
    decoded,
    prepare,
    refusal,
    sequences,
    source_of,
    tokenizer_for,
    user,
    write_chats,
    write_rows,
)
from tuner.config.objective_checks import implied_row_kind
from tuner.data import prepare_pairs
from tuner.data.preparation import read_data
from tuner.errors import UserError
from tuner.evaluation.questions import Trained, read_questions

SHARES = ("dataset_val.fraction=0.2", "dataset_test.fraction=0.25")


def system(text):
    return {"role": "system", "content": text}


def contexts(data, name):
    """The tokens before each answer that a split trains or scores."""
    return {
        sequence.tokens[: start + 1].tobytes()
        for sequence in sequences(data, name)
        for start in np.flatnonzero(sequence.loss_mask[1:] & ~sequence.loss_mask[:-1])
    }


def conversation(rng):
    """From few words, so that many are twins, or share their opening."""
    turns = [system(rng.choice("STU"))] if rng.random() < 0.4 else []
    for _ in range(rng.randint(1, 3)):
        turns += [user(f"q{rng.randrange(25)}"), assistant(rng.choice(["yes", "no"]))]
    return turns


def tangled_rows(rng, pairs):
    rows = []
    for number in range(40):
        turns = conversation(rng)
        ends = range(len(turns), 1, -2) if rng.random() < 0.5 else [len(turns)]  # a row for each reply, or not
        for end in ends:
            row = {"messages": turns[:end]}
            if pairs:
                row = {"chosen": turns[:end], "rejected": [*turns[: end - 1], assistant("maybe")]}
            rows.append(row | {"thread": number})
    rng.shuffle(rows)
    return rows


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_no_held_out_answer_is_trained_in_its_context(model, tmp_path_factory, seed):
    rng, folder = random.Random(seed), tmp_path_factory.mktemp("rows")
    pairs = rng.random() < 0.25
    rows = tangled_rows(rng, pairs)
    for name in ("a", "b", "held"):  # they overlap
        write_rows(folder / f"{name}.jsonl", rng.sample(rows, len(rows) // (4 if name == "held" else 2)))
    first = {"path": str(folder / rng.choice(["a.jsonl", "*.jsonl"]))}
    second = {"path": str(folder / "b.jsonl")}
    held = {"path": str(folder / "held.jsonl")}
    for section in (first, second, held):
        if rng.random() < 0.4:
            section["system_prompt"] = rng.choice("ST")
    if rng.random() < 0.3:
        first["group_by"] = "thread"
    if not pairs and rng.random() < 0.3:
        first["packed"] = "true"
    val, test = rng.choice([(held, {"fraction": 0.3}), ({"fraction": 0.3}, held), ({"fraction": 0.2},) * 2])
    mixed = [first, second][: rng.randint(1, 2)]
    keys = [f"dataset={mixed}", f"dataset_val={val}", f"dataset_test={test}", "eval.turns=all"]
    cfg = config_of(model, None, *keys, *(["dpo.beta=0.1"] if pairs else []))
    try:
        data = read_data(cfg, source_of(model), implied_row_kind(cfg))
    except UserError as error:
        assert "the prompt of every row there is trained too" in str(error)
        return

    trained = contexts(data, "train")
    assert contexts(data, "val") and contexts(data, "test")
    assert not trained & (contexts(data, "val") | contexts(data, "test"))
    texts = [text for text, _ in decoded(data)]
    for question in read_questions(cfg, Trained(data.trained_rows)):
        shown = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in question.prompt.messages)
        shown += "<|im_start|>assistant\n"
        # Of a pair's side, only the last answer is trained.
        found = [text for text in texts if text.startswith(shown) and not (pairs and "user" in text[len(shown) :])]
        assert question.trained or not found


def test_a_conversation_and_its_prefixes_fall_on_one_side_and_all_are_used(model, tmp_path):
    chats = [[turn for t in range(3) for turn in (user(f"{n} q{t}"), assistant(f"{n} a{t}"))] for n in range(40)]
    path = write_chats(tmp_path / "log.jsonl", *(chat[:end] for chat in chats for end in (6, 2, 4)))
    data = prepare(model, path, *SHARES)
    sides = [{answer.split()[0] for answer in answers(data, name)} for name in data.splits]
    assert all(sides) and sum(map(len, sides)) == 40 and sum(map(len, data.splits.values())) == 120
    asked = read_questions(config_of(model, path, *SHARES), Trained(data.trained_rows))
    assert [f"{each.expected['content']}<|im_end|>" for each in asked] == [
        ends[-1] for _, ends in decoded(data, "test")
    ]
    assert not any(each.trained for each in asked)


def test_a_log_of_pairs_falls_on_one_side_too(model, tmp_path):
    rows = []
    for n in range(40):
        for prompt in ([user(f"{n}")], [user(f"{n}"), assistant(f"{n} a"), user("more")]):
            rows.append({"prompt": prompt, "chosen": f"{n} a", "rejected": f"{n} b"})
    data = prepare_pairs(config_of(model, write_rows(tmp_path / "a.jsonl", rows), *SHARES), source_of(model))
    assert sum(len({answer.split()[0] for answer in answers(data, name)}) for name in data.splits) == 40


@pytest.mark.parametrize("own", ["", "Own"])
@pytest.mark.parametrize("configured", [None, "Own", "Other"])
def test_a_single_turn_is_held_out_by_the_hash_of_its_prompt(model, tmp_path, own, configured):
    path = write_rows(tmp_path / "a.jsonl", [{"system": own, "prompt": f"Q  {n}", "answer": n} for n in range(60)])
    data = prepare(model, path, "dataset_test.fraction=0.5", f"dataset.system_prompt={configured}")
    before = "own " if own and configured != "Other" else ""
    expected = [n for n in range(60) if xxhash.xxh3_64_intdigest(f"{before}q {n}".encode()) >= 2**63]
    assert answers(data, "test") == [f"{n}<|im_end|>" for n in expected]


def test_system_messages_that_are_replaced_tell_no_rows_apart(model, tmp_path):
    path = write_chats(
        tmp_path / "a.jsonl", *([system(s), user(f"{n}"), assistant(f"{n}")] for n in range(40) for s in "STU")
    )
    data = prepare(model, path, *SHARES, "dataset.system_prompt=S")
    assert sum(len(set(answers(data, name))) for name in data.splits) == 40
    assert sum(map(len, data.splits.values())) == 120


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])  # the second makes a sequence for each answer
def test_a_shared_greeting_is_not_scored_and_joins_no_conversations(tmp_path, template):
    model = tokenizer_for(tmp_path / "model", template)
    chats = ([user("Hi"), assistant("Hello"), user(f"{n}"), assistant(f"{n}")] for n in range(40))
    data = prepare(model, write_chats(tmp_path / "a.jsonl", *chats), "dataset_test.fraction=0.3")
    held = answers(data, "test")
    assert len(held) == len(data.splits["test"]) == 40 - len(data.splits["train"]) and "Hello" not in "".join(held)
    assert data.inputs["test"][0]["trained_tokens"] == sum(each.loss_mask.sum() for each in sequences(data, "test"))


def exclaim(row):
    return row | {"prompt": row["prompt"] + "!"}


@pytest.mark.parametrize("setting", ["seed=0", "dataset.system_prompt=S", f"dataset.transform={__name__}.exclaim"])
def test_a_held_out_file_inside_the_training_glob_is_not_trained(model, tmp_path, said, setting):
    for name, numbers in (("a", range(6)), ("test", range(6, 9))):
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"q{n}", "answer": n} for n in numbers])
    data = prepare(model, tmp_path / "*.jsonl", f"dataset_test.path={tmp_path}/test.jsonl", setting)
    assert [answer[0] for name in data.splits for answer in answers(data, name)] == list("012345678")
    assert "3 rows: also in a held-out file, so not trained" in said.text


def test_a_prompt_that_is_trained_with_another_answer_is_not_scored(model, tmp_path, said):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": f"q{n}", "answer": "a"} for n in range(4)])
    held = write_rows(tmp_path / "val.jsonl", [{"prompt": prompt, "answer": prompt} for prompt in ("new", " Q2")])
    data = prepare(model, path, f"dataset_val.path={held}")
    assert len(data.splits["train"]) == 4 and answers(data, "val") == ["new<|im_end|>"]
    assert "1 row: the same prompt is trained, so not scored" in said.text and "val.jsonl, line 2)" in said.text
    write_rows(held, [{"prompt": "q2", "answer": "b"}])
    assert "every row there is trained too" in refusal(model, path, f"dataset_val.path={held}")
    assert "has every row of dataset" in refusal(model, path, f"dataset_val.path={path}")
