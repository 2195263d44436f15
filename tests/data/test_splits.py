"""Packs, held-out shares, and the keys that choose them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import answers, config_of, decoded, prepare, refusal, sequences, write_rows
from tests.support.tiny import public_data
from tuner.core.batch import Batch
from tuner.data.packing import pack
from tuner.errors import UserError

SHARES = ("dataset_val.fraction=0.1", "dataset_test.fraction=0.2")


def numbered(path, numbers):
    return write_rows(path, [{"question": f"q{n}", "answer": str(n), "Customer ID": n % 40} for n in numbers])


def members(data):
    return {name: {int(answer.removesuffix("<|im_end|>")) for answer in answers(data, name)} for name in data.splits}


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packs_are_those_of_a_plain_best_fit(lengths):
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [index for index, load in enumerate(loads) if load + length <= 20]
        if fitting:
            loads[max(fitting, key=loads.__getitem__)] += length
        else:
            loads.append(length)
    packs = pack(np.array(lengths), 20)
    assert sorted(np.bincount(packs, lengths)) == sorted(loads)
    assert list(dict.fromkeys(packs.tolist())) == list(range(len(loads)))


def test_a_pack_keeps_its_documents_apart(model, chats):
    alone, packed = prepare(model, chats), prepare(model, chats, "dataset.packed=true", "tokenizer.max_seq_len=256")
    assert len(packed.splits["train"]) < 10 and sorted(decoded(packed)) == sorted(decoded(alone))
    by_id = {sequence.id: sequence for sequence in sequences(alone)}
    for row in map(packed.splits["train"].row, range(len(packed.splits["train"]))):
        assert sum(len(sequence.tokens) for sequence in row.sequences) <= 256
        batch = Batch.from_rows([row])
        for number, (start, length, parent, sequence_id) in enumerate(batch.segments):
            document = by_id[sequence_id]
            assert parent == -1 and batch.position_ids[start : start + length].tolist() == list(range(length))
            targets = batch.target_sequences == number
            assert batch.target_tokens[targets].tolist() == document.tokens[document.loss_mask].tolist()
            assert (batch.target_positions[targets] - start + 1).tolist() == np.flatnonzero(document.loss_mask).tolist()


def test_packs_default_to_4096_tokens_within_the_models_limit(model, chats):
    splits = [prepare(model, chats, "dataset.packed=true", max_positions=n).splits["train"] for n in (512, 8192)]
    assert [split.selections[0].pack_length for split in splits] == [512, 4096]


def test_a_row_longer_than_a_pack_is_whole_in_a_pack_of_its_own(model, tmp_path):
    rows = [{"prompt": "Q", "completion": "a" * length} for length in (10, 5100, 20, 9000)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    alone, packed = (prepare(model, path, f"dataset.packed={on}", max_positions=8192) for on in ("false", "true"))
    assert sorted(decoded(packed)) == sorted(decoded(alone))
    packs = packed.splits["train"]
    lengths = [[len(sequence.tokens) for sequence in packs.row(row).sequences] for row in range(len(packs))]
    assert lengths == [[32, 42], [5122], [8192]]  # the prompt and the markers take 22


def test_a_long_document_is_split_to_fit_the_packs(model, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "a" * 5000}])
    packs = prepare(model, path, "dataset.packed=true", max_positions=8192).splits["train"]
    assert [packs.length(row) for row in range(len(packs))] == [4096, 906]


def test_gsm8k_packs_are_98_percent_full(smollm2):
    data = prepare(smollm2, public_data("gsm8k/train.jsonl"), "dataset.packed=true", "tokenizer.max_seq_len=2048")
    [counts] = data.inputs["train"]
    assert counts["rows"] == 7473 and counts["tokens"] / (counts["packs"] * 2048) >= 0.98


def test_held_out_rows_stay_put_when_rows_are_added_or_settings_change(model, tmp_path):
    before = members(prepare(model, numbered(tmp_path / "a.jsonl", range(400)), *SHARES))
    assert sorted(number for split in before.values() for number in split) == list(range(400))
    assert 25 <= len(before["val"]) <= 55 and 55 <= len(before["test"]) <= 105
    changes = ("seed=5", "dataset.system_prompt=Hi", "dataset.packed=true")
    after = members(prepare(model, numbered(tmp_path / "b.jsonl", reversed(range(500))), *SHARES, *changes))
    assert {name: split & set(range(400)) for name, split in after.items()} == before
    assert members(prepare(model, tmp_path / "a.jsonl", SHARES[1]))["test"] == before["test"]


@pytest.mark.parametrize("section", ["dataset", "dataset_val"])
def test_a_group_is_never_divided(model, tmp_path, said, section):
    data = prepare(model, numbered(tmp_path / "a.jsonl", range(200)), *SHARES, f"{section}.group_by=customer_id")
    groups = [{number % 40 for number in split} for split in members(data).values()]
    assert sum(map(len, groups)) == 40 and all(groups) and "columns not used" not in said.text
    assert "no 'shop'" in refusal(model, tmp_path / "a.jsonl", *SHARES, f"{section}.group_by=shop")


def test_an_empty_share_is_refused(model, tmp_path):
    message = refusal(model, numbered(tmp_path / "a.jsonl", range(3)), "dataset_val.fraction=0.0001")
    assert message.startswith("dataset_val.fraction is 0.0001") and "no row falls in that share" in message


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["dataset.fraction=0.1"], "dataset_val.fraction"),
        (["dataset_val.path=b.jsonl", "dataset_val.weight=2"], "weight"),
        (["dataset_val.path=b.jsonl", "dataset_val.packed=true"], "packed"),
        (["dataset_val.path=b.jsonl", "dataset_val.fraction=0.1"], "Remove one of the two"),
        (["dataset_val.path=b.jsonl", "dataset_val.group_by=x"], "dataset_val.fraction, which is unset"),
        (["dataset_val.split=test"], "no rows to read"),
        (["dataset_val.fraction=0.5", "dataset_test.fraction=0.5"], "no rows to train on"),
        (["dataset.group_by=x"], "no rows are held out"),
        ([*SHARES, "dataset_val.group_by=x", "dataset_test.group_by=y"], "Set it once"),
        (["dataset.max_skipped=0.5"], "dataset.on_error=skip"),
        (["dataset.encoding=klingon"], "not a text encoding"),
        (["dataset.delimiter=comma"], "one character"),
        (["dataset.split=train[95%]"], "not a split"),
    ],
)
def test_keys_without_effect_are_refused_before_any_file_is_read(overrides, named):
    with pytest.raises(UserError, match=named):
        config_of("absent", "absent.jsonl", *overrides)
