"""Rows that are already tokenised, and files that are compressed with zstd."""

import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import answers, assistant, decoded, prepare, refusal, sequences, user, write_chats, write_rows
from tuner.data.readers.tokenized_rows import read_documents

CHATS = [[user(f"Question {number}?"), assistant(f"Answer {number}")] for number in range(20)]


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


@pytest.fixture
def from_text(model, tmp_path):
    return prepare(model, write_chats(tmp_path / "chats.jsonl", *CHATS))


def with_labels(tokens, mask):
    return {
        "input_ids": tokens,
        "labels": [token if trained else -100 for token, trained in zip(tokens, mask, strict=True)],
    }


SPELLINGS = {
    "labels": with_labels,
    "completion_mask": lambda tokens, mask: {"input_ids": tokens, "completion_mask": [int(each) for each in mask]},
    "assistant_masks": lambda tokens, mask: {"input_ids": tokens, "assistant_masks": mask},
    "beside its text": lambda tokens, mask: {"text": "unused", **with_labels(tokens, mask)},
    "a mask beside its text": lambda tokens, mask: {"text": "unused", "input_ids": tokens, "completion_mask": mask},
    "as a table's cells": lambda tokens, mask: {
        name: json.dumps(each) for name, each in with_labels(tokens, mask).items()
    },
    "padded": lambda tokens, mask: {
        **with_labels([0, *tokens, 0], [False, *mask, True]),
        "attention_mask": [0, *[1] * len(tokens), 0],
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_tokens_train_as_the_text_that_they_came_from(model, tmp_path, from_text, spelling):
    rows = [SPELLINGS[spelling](each.tokens.tolist(), each.loss_mask.tolist()) for each in sequences(from_text)]
    data = prepare(model, write_rows(tmp_path / "tokens.jsonl", rows))
    assert decoded(data) == decoded(from_text)
    assert data.tokenizer_files == from_text.tokenizer_files


def test_answers_to_one_prompt_are_held_out_together(model, tmp_path):
    rows = [with_labels([1, prompt, answer], [0, 0, 1]) for prompt in range(40, 80) for answer in (90, 91)]
    data = prepare(model, write_rows(tmp_path / "a.jsonl", rows), "dataset_val.fraction=0.3")
    trained, held = ({int(each.tokens[1]) for each in sequences(data, name)} for name in ("train", "val"))
    assert held and not trained & held and len(trained | held) == 40


def test_without_a_mask_every_token_is_trained_up_to_the_limit(model, tmp_path, said):
    data = prepare(model, write_rows(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7, 8]}]), "tokenizer.max_seq_len=3")
    (sequence,) = sequences(data)
    assert (sequence.tokens.tolist(), sequence.loss_mask.tolist()) == ([5, 6, 7], [False, True, True])
    assert "truncated" in said.text and "don't teach the model to stop" in said.text


@given(
    st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=4), min_size=1, max_size=4),
    st.booleans(),
    st.integers(0, 1),
)
def test_a_packed_row_comes_apart_into_its_documents(documents, by_length, first_position):
    row = {"input_ids": [token for each in documents for token in each]}
    if by_length:
        row["seq_lengths"] = [len(each) for each in documents]
    else:
        row["position_ids"] = [position for each in documents for position in range(len(each))]
        row["position_ids"][0] = first_position  # not 0 where the row before had the document's start
    assert [each.tokens.tolist() for each in read_documents(row, {name: name for name in row})] == documents


@pytest.mark.parametrize(
    ("row", "keys", "named"),
    [
        ({"input_ids": [1, 100_000]}, [], "the token 100000, but the tokenizer's ids go from 0 to"),
        ({"input_ids": [1, -100]}, [], "the token -100"),
        ({"input_ids": [1, 2.5]}, [], "not a list of whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, [], "shifted by one"),
        ({"input_ids": [1, 2, 3], "labels": [-100, 9, 3]}, [], "At index 1, 'labels' has 9"),
        ({"input_ids": [1, 2], "labels": [2]}, [], "one for each token"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, [], "only 0 and 1"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1], "loss_mask": [1, 1]}, [], "could be the loss mask"),
        ({"input_ids": [1, 2]}, ["dataset.system_prompt=Hi"], "dataset.system_prompt cannot change it"),
        ({"text": "a"}, ["dataset.format=tokenized"], "has no 'input_ids'"),
    ],
)
def test_tokens_that_would_train_something_else_are_refused(model, tmp_path, row, keys, named):
    message = refusal(model, write_rows(tmp_path / "a.jsonl", [row]), *keys)
    assert "a.jsonl, line 1" in message and named in message


def test_zstd_is_read_in_several_frames_and_within_the_limit(model, tmp_path, from_text):
    lines = (tmp_path / "chats.jsonl").read_bytes().splitlines(keepends=True)
    (path := tmp_path / "packed.jsonl.zst").write_bytes(b"".join(map(zstd, lines)))
    assert decoded(prepare(model, path)) == decoded(from_text)
    path.write_bytes(path.read_bytes()[:-5])
    assert "cannot be read" in refusal(model, path)
    path.write_bytes(zstd(b"\n" * (65 << 20)))
    assert "more than 500 times its size" in refusal(model, path)


def test_a_compressed_table_in_a_folder_is_read(model, tmp_path):
    (tmp_path / "train.csv.zst").write_bytes(zstd("question;answer\nWie?;Grüße\n".encode("utf-16")))
    assert answers(prepare(model, tmp_path)) == ["Grüße<|im_end|>"]
