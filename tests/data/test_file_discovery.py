"""Which of a folder's files a section reads."""

import pytest

from tests.data.helpers import answers, prepare, refusal, write_rows

CHATS = ["data/train_sft-00000-of-00001", "data/train_gen-00000-of-00001", "data/test_sft-00000-of-00001"]
SUMS = ["easy/train-00000", "easy/test-00000", "hard/train-00000", "hard/test-00000"]


@pytest.fixture
def folder(tmp_path):
    def write(names):
        for name in names:
            write_rows(tmp_path / f"{name}.jsonl", [{"question": name, "answer": name}])
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("names", "keys", "read"),
    [
        (["dev_notes", "driving_test_tips", "sales", "training_courses"], [], [0, 1, 2, 3]),
        (["more", "test", "train_1", "train_2", "val-00000-of-00001"], [], [0, 2, 3]),
        (["mails_test", "mails_train", "mails.extra"], [], [2, 1]),
        (["mails_test", "mails_train"], ["split=test"], [0]),
        (["test/a", "train/x/a", "train/y/a"], [], [1, 2]),
        (["2023/a", "2024/a"], [], [0, 1]),
        (["2023/a", "2024/a"], ["name='2024'"], [1]),
        (["train-00000-of-00001", "unlabelled-00000-of-00001"], [], [0]),
        (CHATS, ["split=train_gen"], [1]),
        (CHATS, ["split=test"], [2]),
        (CHATS[::2], [], [0]),
        (SUMS, ["name=hard"], [2]),
        (SUMS, ["name=easy", "split=test"], [1]),
    ],
)
def test_only_a_splits_own_name_selects_a_file(model, folder, names, keys, read):
    data = prepare(model, folder(names), *(f"dataset.{key}" for key in keys))
    assert answers(data) == [f"{names[index]}<|im_end|>" for index in read]


@pytest.mark.parametrize(
    ("names", "keys", "named"),
    [
        (CHATS, [], "Set dataset.split to one of train_gen, train_sft."),
        (SUMS, [], "Set dataset.name to one of easy, hard."),
        (SUMS, ["name=medium"], "Set dataset.name to one of easy, hard."),
        (["train", "test_hard"], [], "test_hard.jsonl beside train.jsonl"),
    ],
)
def test_a_folder_that_leaves_a_choice_lists_it(model, folder, names, keys, named):
    assert named in refusal(model, folder(names), *(f"dataset.{key}" for key in keys))


def test_rows_that_cannot_be_read_are_not_left_out(model, folder):
    path = folder(["may"])
    (path / "may.xlsx").write_bytes(b"PK\x03\x04")
    assert answers(prepare(model, path)) == ["may<|im_end|>"]
    (path / "june.jsonl.xz").write_bytes(b"\xfd7zXZ")
    assert "june.jsonl.xz: It is compressed with xz" in refusal(model, path)
