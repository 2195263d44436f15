"""Hub data sets, slices and the user's own Python."""

import sys
import zipfile

import datasets
import huggingface_hub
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
    repository = tmp_path / "repository"
    write_rows(repository / "train.jsonl", ROWS)
    build = datasets.load_dataset_builder

    def build_locally(path, name, revision):
        if (path, name, revision) != ("acme/sums", "main", None):
            raise FileNotFoundError(f"Dataset '{path}' doesn't exist on the Hub")
        return build(str(repository), cache_dir=str(tmp_path / "arrow"))

    def load_locally(path, name, split, revision):
        builder = build_locally(path, name, revision)
        builder.download_and_prepare()
        return builder.as_dataset(split)

    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *names: tmp_path)
    monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path / "extracted")
    monkeypatch.setattr(datasets, "load_dataset_builder", build_locally)
    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    return repository


@pytest.mark.parametrize("split", ["train", "train[:95%]", "train[95%:]", "train[5:-20]", "train[-15%:]"])
def test_a_slice_of_a_file_is_that_of_the_hub(model, tmp_path, hub, split):
    from_hub = prepare(model, "acme/sums", "dataset.name=main", f"dataset.split={split}")
    from_file = prepare(model, tmp_path / "repository" / "train.jsonl", f"dataset.split={split}")
    expected = [int(row["answer"]) for row in datasets.load_dataset("acme/sums", "main", split, None)]
    assert numbers(from_hub) == numbers(from_file) == expected


def test_a_hub_set_that_does_not_load_says_why(model, hub):
    assert "doesn't exist on the Hub" in refusal(model, "acme/other")
    assert "Unknown split" in refusal(model, "acme/sums", "dataset.name=main", "dataset.split=dev")


def test_hub_splits_can_be_added(model, hub):
    write_rows(hub / "test.jsonl", ROWS[7:9])
    assert numbers(prepare(model, "acme/sums", "dataset.name=main", "dataset.split=train[:2]+test[1:]")) == [0, 1, 8]


@pytest.mark.parametrize("name", ["train.csv", "train.jsonl", "train.zip"])
def test_hub_cells_are_trained_as_written_also_without_the_hub(model, hub, monkeypatch, name):
    (hub / "train.jsonl").unlink()
    table, expected = "question,answer\nZip?,02134\nCost?,1.50\n", ["02134", "1.50"]
    if name == "train.jsonl":
        expected = ["2024-03-01", "2025-01-02"]
        write_rows(hub / name, [{"question": "When?", "answer": day} for day in expected])
    elif name == "train.csv":
        (hub / name).write_text(table)
    else:
        with zipfile.ZipFile(hub / name, "w") as archive:
            archive.writestr("rows.csv", table)
    online = answers(prepare(model, "acme/sums", "dataset.name=main"))

    def unreachable(*arguments, **keys):
        raise ConnectionError("The hub is out of reach")

    monkeypatch.setattr(datasets, "load_dataset_builder", unreachable)
    assert (
        online
        == answers(prepare(model, "acme/sums", "dataset.name=main"))
        == [f"{each}<|im_end|>" for each in expected]
    )


@pytest.mark.parametrize("stored", ["parquet", "saved", "hub parquet", "hub csv"])
def test_classes_are_trained_by_name_and_minus_one_has_no_answer(model, hub, tmp_path, said, stored):
    features = datasets.Features(question=datasets.Value("string"), answer=datasets.ClassLabel(names=["ham", "spam"]))
    table = datasets.Dataset.from_dict({"question": ["x", "y", "z"], "answer": [1, -1, 0]}, features)
    (hub / "train.jsonl").unlink()
    source = ["acme/sums", "dataset.name=main"]
    if stored == "saved":
        table.save_to_disk(tmp_path / "saved")
        source = [tmp_path / "saved"]
    elif stored == "hub csv":
        table.to_csv(hub / "train.csv")
        columns = "{name: question, dtype: string}, {name: answer, dtype: {class_label: {names: [ham, spam]}}}"
        (hub / "README.md").write_text(f"---\ndataset_info: {{features: [{columns}]}}\n---\n")
    else:
        table.to_parquet(hub / "train.parquet")
        source = [hub / "train.parquet"] if stored == "parquet" else source
    assert answers(prepare(model, *source)) == ["spam<|im_end|>", "ham<|im_end|>"]
    assert "1 row: nothing to train" in said.text


def test_a_transform_gets_a_class_as_its_number(model, own_code, tmp_path):
    features = datasets.Features(question=datasets.Value("string"), answer=datasets.ClassLabel(names=["even", "odd"]))
    datasets.Dataset.from_dict({"question": ["x", "y"], "answer": [0, 1]}, features).to_parquet(tmp_path / "a.parquet")
    assert answers(prepare(model, "a.parquet", "dataset.transform=my_rows.odd_twice")) == ["odd<|im_end|>"] * 2


@pytest.mark.parametrize("format", ["numpy", "pandas"])
def test_a_set_saved_in_another_format_is_read(model, tmp_path, format):
    rows = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}]}]
    datasets.Dataset.from_list(rows).with_format(format).save_to_disk(tmp_path)
    assert numbers(prepare(model, tmp_path)) == [7]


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
