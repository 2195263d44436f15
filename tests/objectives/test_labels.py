"""KTO's rows, with their labels as people save them."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import answers, assistant, config_of, make_tokenizer, source_of, user, write_rows
from tuner.config.schema.data import RowsConfig
from tuner.data import inspection, prepare_pairs
from tuner.data.notes import Notes, Place, RowError
from tuner.data.readers.labels import LabelledReader
from tuner.errors import UserError
from tuner.evaluation.questions import read_questions

SPELLINGS = [
    *[(True, False), (1, 0), (1.0, 0.0), (1, -1), ("+1", "-1"), ("1.0", "0.0"), ("1,0", "0,0")],
    *[("True", "False"), ("WAHR", "FALSCH"), ("yes", "no"), ("Y", "N"), ("good", "bad"), ("up", "down")],
    *[("thumbs_up", "thumbs down"), ("desirable", "undesirable"), ("\U0001f44d\U0001f3fd", "\U0001f44e\ufe0f")],
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def read(model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tuner")

    def labelled(rows, *overrides):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return prepare_pairs(config_of(model, path, "dpo.loss=kto", *overrides), source_of(model))

    return labelled


def rows_with(*labels, column="label"):
    return [{"prompt": f"Q{i}", "completion": f"A{i}", column: label} for i, label in enumerate(labels)]


def labels_of(data):
    return data.splits["train"].labels.tolist()


def label_of(value):
    reader = LabelledReader(RowsConfig(), None, Notes())
    return reader.read(Place(0, 1), rows_with(value)[0]).desirable


@given(st.sampled_from(SPELLINGS), st.sampled_from([str.upper, str.title, " {} ".format, lambda same: same]))
def test_a_label_is_read_in_any_usual_spelling(spelling, change):
    assert [label_of(change(each) if isinstance(each, str) else each) for each in spelling] == [True, False]


@given(st.integers().filter(lambda number: abs(number) > 1) | st.floats(0.01, 0.99) | st.sampled_from(["maybe", [1]]))
def test_a_rating_or_another_word_is_never_taken_for_a_label(value):
    with pytest.raises(RowError, match="must say whether the answer is desirable"):
        label_of(value)


@pytest.mark.parametrize(("header", "settings"), [("Prompt;Response;Label", []), ("q;a;mark", ["{label: mark}"])])
def test_a_spreadsheets_table_gives_the_rows_of_clean_json(read, tmp_path, header, settings):
    (tmp_path / "rows.csv").write_text(f"Ratings\r\n{header}\r\nQ0;A0;TRUE\r\nQ1;A1;FALSE\r\n", "utf-8-sig")
    table = read(tmp_path / "rows.csv", *(f"dataset.column_map={each}" for each in settings))
    assert table.fingerprint == read(rows_with(True, False)).fingerprint != read(rows_with(False, True)).fingerprint


def test_a_class_is_read_by_its_name_whichever_number_it_has(read, tmp_path):
    from datasets import ClassLabel, Dataset

    rows = Dataset.from_list(rows_with(0, 1)).cast_column("label", ClassLabel(names=["good", "bad"]))
    rows.to_parquet(tmp_path / "rows.parquet")
    assert labels_of(read(tmp_path / "rows.parquet")) == [True, False]


def test_a_conversations_label_judges_only_its_last_answer(read):
    turns = [user("Q"), assistant("early"), user("R"), assistant("judged")]
    data = read([{"messages": turns, "kto_tag": False}])
    split = read([{"prompt": turns[:3], "completion": turns[3:], "label": False}])
    assert "early" not in str(answers(data)) and "judged" in str(answers(data))
    assert data.fingerprint == split.fingerprint


def test_a_pair_gives_a_row_for_each_answer_and_both_stay_on_one_side(read):
    pairs = [{"prompt": f"Q{i}", "chosen": "good", "rejected": "bad"} for i in range(20)]
    sides = [("good", True), ("bad", False)]
    rows = [{"prompt": f"Q{i}", "completion": text, "label": label} for i in range(20) for text, label in sides]
    data = read(pairs, "dataset_val.fraction=0.3")
    assert data.fingerprint == read(rows, "dataset_val.fraction=0.3").fingerprint
    assert data.splits["val"].labels.tolist() == [True, False] * (len(data.splits["val"]) // 2)
    assert inspection.problems(data) == []


def test_labels_stay_with_their_rows_when_others_are_left_out(read, caplog):
    rows = rows_with(True, True, False, None, True, False, False)
    rows[0]["completion"], rows[1]["prompt"] = " ", "long" * 50
    data = read(rows, "dataset.on_error=skip", "tokenizer.max_seq_len=64")
    assert [json.loads(line)["label"] for line in inspection.json_lines(data, None)] == [False, True, False, False]
    assert "4 rows (1 desirable, 3 undesirable)" in caplog.text and "dpo.desirable_weight=3 evens" in caplog.text
    assert inspection.problems(read(rows[2:3] + rows[4:], "dpo.desirable_weight=3")) == []


def test_rows_of_one_kind_are_pointed_out(read, caplog):
    read(rows_with(1, 1))
    assert "every training row is labelled desirable" in caplog.text


def test_only_desirable_answers_are_expected_in_an_evaluation(model, tmp_path):
    path = write_rows(tmp_path / "test.jsonl", rows_with(False, True))
    cfg = config_of(model, tmp_path / "unread.jsonl", "dpo.loss=kto", f"dataset_test.path={path}")
    assert [question.expected["content"] for question in read_questions(cfg)] == ["A1"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (rows_with(True, None), "line 2: The column 'label' is empty"),
        (rows_with(1, 0, -1), "line 3: The column 'label' has both 0 and -1"),
        (rows_with(1, 5, column="rating"), "line 2: The column 'rating' is '5'"),
        (rows_with(1, column="mark"), "dataset.column_map='{label: YOUR_COLUMN}'"),
        ([rows_with(1, column="vote")[0] | {"liked": 0}], "Both 'vote' and 'liked' could be the label"),
        ([{"text": "Plain.", "label": True}], "KTO needs a prompt and its answer"),
    ],
)
def test_a_row_whose_label_is_in_doubt_is_refused(read, rows, message):
    with pytest.raises(UserError, match=message):
        read(rows)


def test_the_other_losses_point_labelled_rows_to_kto(read):
    with pytest.raises(UserError, match=r"set dpo\.loss=kto"):
        read(rows_with(True), "dpo.loss=sigmoid")
