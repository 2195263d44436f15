"""Hub data sets, slices and the user's own Python."""

import sys

import datasets
import pytest

from tests.data.helpers import answers, prepare, refusal, write_rows

ROWS = [{"question": f"q{number}", "answer": str(number)} for number in range(30)]
CODE = """
import os

def rows(count):
    for number in range(count):
        yield {"question": "q", "answer": os.environ.get("PREFIX", "") + str(number)}

def lines(path):
    return [{"text": line} for line in open(path).read().split()]

def odd_twice(row):
    return [row, row] if int(row["answer"]) % 2 else None

def nothing(row):
    pass

def failing(row):
    return {"prompt": "q", "completion": 1 // (int(row["answer"]) - 2)}
"""


def numbers(data, name="train"):
    return [int(answer.removesuffix("<|im_end|>")) for answer in answers(data, name)]


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_rows.py").write_text(CODE)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real `datasets` library, on a local folder that stands in for the repository acme/sums."""
    write_rows(tmp_path / "repository" / "train.jsonl", ROWS)
    load = datasets.load_dataset

    def load_locally(path, name, split, revision):
        if (path, name, revision) != ("acme/sums", "main", None):
            raise FileNotFoundError(f"Dataset '{path}' doesn't exist on the Hub")
        files = str(tmp_path / "repository" / "train.jsonl")
        return load("json", data_files=files, split=split, cache_dir=str(tmp_path / "arrow"))

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", load_locally)


@pytest.mark.parametrize("split", ["train", "train[:95%]", "train[95%:]", "train[5:-20]", "train[-15%:]"])
def test_a_slice_of_a_file_is_that_of_the_hub(model, tmp_path, hub, split):
    from_hub = prepare(model, "acme/sums", "dataset.name=main", f"dataset.split={split}")
    from_file = prepare(model, tmp_path / "repository" / "train.jsonl", f"dataset.split={split}")
    expected = [int(row["answer"]) for row in datasets.load_dataset("acme/sums", "main", split, None)]
    assert numbers(from_hub) == numbers(from_file) == expected


def test_a_hub_set_that_does_not_load_says_why(model, hub):
    assert "doesn't exist on the Hub" in refusal(model, "acme/other")
    assert "Unknown split" in refusal(model, "acme/sums", "dataset.name=main", "dataset.split=dev")


def test_a_folder_saved_by_datasets(model, tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS[:20]), "validation": datasets.Dataset.from_list(ROWS[20:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    data = prepare(model, tmp_path, "dataset.split=train[:3]", f"dataset_val.path={tmp_path}")
    assert numbers(data) == [0, 1, 2] and numbers(data, "val") == list(range(20, 30))


def test_a_component_gets_its_arguments_and_is_never_stale(model, own_code, monkeypatch, tmp_path):
    keys = ("dataset._component_=my_rows.rows", "dataset.count=3")
    assert numbers(prepare(model, None, *keys)) == [0, 1, 2]
    monkeypatch.setenv("PREFIX", "7")
    assert numbers(prepare(model, None, *keys)) == [70, 71, 72]
    (tmp_path / "words").write_text("x1 x2")
    assert numbers(prepare(model, "words", "dataset._component_=my_rows.lines")) == [1, 2]
    assert "TypeError" in refusal(model, None, keys[0])


def test_a_transform_may_drop_and_multiply_rows(model, own_code, tmp_path, said):
    path = write_rows(tmp_path / "rows.jsonl", ROWS[:4])
    assert numbers(prepare(model, path, "dataset.transform=my_rows.odd_twice")) == [1, 1, 3, 3]
    assert "2 rows: left out by dataset.transform" in said.text and "lines 1, 3)" in said.text
    assert "left out every row" in refusal(model, path, "dataset.transform=my_rows.nothing")
    message = refusal(model, path, "dataset.transform=my_rows.failing")
    assert (
        "rows.jsonl, line 3: dataset.transform raised ZeroDivisionError" in message and "my_rows.py, line 18" in message
    )


def test_a_transform_may_return_sharegpt_turns_or_rows_with_a_role_column(model, tmp_path, monkeypatch):
    (tmp_path / "my_lists.py").write_text(
        "def turns(row):\n    return [{'from': 'human', 'value': row['q']}, {'from': 'gpt', 'value': row['a']}]\n"
        "def rows(row):\n    return [{**row, 'role': 'nurse'}]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    path = write_rows(tmp_path / "rows.jsonl", [{"q": "Q", "a": "A"}])
    for name in ("turns", "rows"):
        assert answers(prepare(model, path, f"dataset.transform=my_lists.{name}")) == ["A<|im_end|>"]
