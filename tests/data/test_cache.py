"""Rows are tokenised once, never go stale, and reach ranks that have none of the files."""

import json
import os
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from tests.data.helpers import answers, decoded, make_tokenizer, prepare, refusal, tokenizer_for, write_rows
from tests.support.ranks import run_ranks
from tests.support.tiny import CHATML
from tuner.data import cache_transfer
from tuner.data.chat import renderer
from tuner.data.readers.data_file import DataFile
from tuner.data.token_cache import cache_folder
from tuner.data.tokenization import RowTokenizer
from tuner.run.ref_cache import ReferenceCache


@pytest.fixture
def passes(tmp_path, monkeypatch):
    """An empty cache, and a list that grows with each pass of the tokenizer over a data set."""
    monkeypatch.setenv("TUNE_CACHE_DIR", str(tmp_path / "cache"))
    made, write = [], RowTokenizer.write
    monkeypatch.setattr(RowTokenizer, "write", lambda self, folder: made.append(folder) or write(self, folder))
    return made


def test_the_key_is_content_and_never_a_path(model, chats, tmp_path, passes):
    first = prepare(model, chats)
    moved = prepare(shutil.copytree(model, tmp_path / "model"), shutil.copy(chats, tmp_path / "moved.jsonl"))
    prepare(model, chats, "dataset.weight=2", "dataset_val.fraction=0.3", "dataset.packed=true", "seed=1")
    assert len(passes) == 1 and moved.fingerprint == first.fingerprint
    assert json.loads(json.dumps(moved.inputs))["train"][0]["files"][0]["name"].endswith("moved.jsonl")


def test_whatever_changes_the_tokens_is_in_the_key(model, tmp_path, passes):
    path = write_rows(tmp_path / "rows.jsonl", [{"q": "Q", "a": "old answer", "other": "other"}])
    variants = [
        prepare(model, path),
        prepare(make_tokenizer(tmp_path / "template", CHATML.replace("\n", " ")), path),
        prepare(make_tokenizer(tmp_path / "tokens", tokens=["answer"]), path),
        prepare(model, path, "tokenizer.add_tokens=[old]"),
        prepare(model, path, "tokenizer.max_seq_len=24"),
        prepare(model, path, "dataset.train_on_input=true"),
        prepare(model, path, "dataset.system_prompt=S"),
        prepare(model, path, "dataset.column_map={completion: other}"),
    ]
    times = path.stat()
    path.write_text(path.read_text().replace("old", "new"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    variants.append(prepare(model, path))
    assert answers(variants[-1]) == ["new answer<|im_end|>"]
    assert len({data.fingerprint["train"] for data in variants}) == len(passes) == len(variants)


def test_a_template_that_prints_the_date_can_resume_tomorrow(chats, tmp_path, passes, monkeypatch):
    model = tokenizer_for(tmp_path / "model", "llama3_2")
    today = prepare(model, chats)
    text = decoded(today)
    monkeypatch.setattr(renderer, "datetime", type("Later", (), {"now": lambda: datetime(2099, 1, 1)}))
    assert decoded(prepare(model, chats)) == text
    shutil.rmtree(cache_folder())
    elsewhere = prepare(model, chats)
    assert "2099" in decoded(elsewhere)[0][0] and elsewhere.fingerprint == today.fingerprint


def test_a_damaged_entry_is_made_again(model, chats, passes):
    expected = decoded(prepare(model, chats))
    next(cache_folder().glob("*/tokens")).write_bytes(b"cut")
    assert decoded(prepare(model, chats)) == expected and len(passes) == 2


@pytest.mark.parametrize("name", ["tokens", "trained", "sequences", "rows", "members"])
def test_zeroed_bytes_are_noticed(model, chats, passes, name):
    packed = ["dataset.packed=true", "tokenizer.max_seq_len=200"]
    expected = decoded(prepare(model, chats, *packed))
    path = next(cache_folder().glob(f"*/{name}"))
    whole = path.read_bytes()
    _zero_half(path)
    assert decoded(prepare(model, chats, *packed)) == expected and path.read_bytes() == whole


def test_a_changed_record_is_noticed(model, chats, passes):
    prepare(model, chats)
    manifest = next(cache_folder().glob("*/entry.json"))
    manifest.write_text(manifest.read_text().replace('"rows_read": 24', '"rows_read": 25'))
    assert prepare(model, chats).inputs["train"][0]["rows_read"] == 24 and len(passes) == 2


def _zero_half(path):
    stored = path.read_bytes()
    path.write_bytes(stored[: len(stored) // 2].ljust(len(stored), b"\0"))


def test_a_damaged_reference_is_unknown_until_it_is_scored_again(passes):
    cache, keys, values = ReferenceCache("model", 2), np.arange(1, 5, dtype=np.uint64), -np.arange(1.0, 9).reshape(4, 2)
    cache.add(keys, values)
    path = cache_folder().with_name("reference") / "model-2"
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 4 + 8)  # the second pair's first value
        file.write(bytes(8))
    assert np.isnan(cache.read(keys)[:, 0]).tolist() == [False, True, False, False]
    cache.add(keys[1:2], values[1:2])
    assert np.array_equal(cache.read(keys), values)


@pytest.mark.parametrize("restored_in_time", [False, True])
def test_what_is_cached_is_what_was_hashed(model, chats, tmp_path, passes, monkeypatch, restored_in_time):
    path = Path(shutil.copy(chats, tmp_path / "rows.jsonl"))
    whole, times, read = path.read_bytes(), path.stat(), DataFile.rows

    def restore():
        path.write_bytes(whole)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    def read_while_cut(self, note):
        time.sleep(0.02)  # past a tick of the file system's clock
        path.write_bytes(b"".join(whole.splitlines(keepends=True)[:20]))
        yield from read(self, note)
        if restored_in_time:
            restore()

    with monkeypatch.context() as patched:
        patched.setattr(DataFile, "rows", read_while_cut)
        assert "rows.jsonl changed while its rows were being read" in refusal(model, path)
    restore()
    assert len(prepare(model, path).splits["train"]) == 24


@pytest.mark.parametrize(
    ("keys", "place"), [(["dataset.transform=builtins.dict"], "could not write /"), ([], "Set TUNE_CACHE_DIR")]
)
def test_a_full_disk_is_refused_and_leaves_no_entry(model, chats, passes, keys, place):
    prepare(model, chats, "tokenizer.max_seq_len=999")  # so that nothing is imported under the limit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = refusal(model, chats, *keys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert place in message and "File too large" in message
    assert len([path for path in cache_folder().iterdir() if path.is_dir()]) == 1


def test_a_refused_file_leaves_no_entry(model, tmp_path, passes):
    refusal(model, write_rows(tmp_path / "rows.jsonl", [{"text": "fine"}, 5]))
    assert not [path for path in cache_folder().iterdir() if path.is_dir()]


def test_runs_that_start_together_tokenise_once(model, chats, passes):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: decoded(prepare(model, chats)), range(3)))
    assert len(passes) == 1 and found == [found[0]] * 3


def test_a_cache_that_cannot_be_written_names_the_variable(model, chats, monkeypatch):
    monkeypatch.setenv("TUNE_CACHE_DIR", str(chats))
    assert "Set TUNE_CACHE_DIR" in refusal(model, chats)


def _prepare_on_rank(folder, model, chats):
    rank = int(os.environ["RANK"])
    cache_transfer._PIECE_BYTES = 1000
    os.environ["TUNE_CACHE_DIR"] = str(folder / ("second" if rank else "first"))
    not_a_folder = chats
    if rank:
        model, chats = folder / "no_model", folder / "no_rows.jsonl"
    settings = ["dataset.packed=true", "tokenizer.max_seq_len=200", "dataset_val.fraction=0.3"]
    data = prepare(model, chats, *settings)
    result = [decoded(data), decoded(data, "val"), data.fingerprint, refusal(model, chats, "tokenizer.max_seq_len=2")]
    if rank == 1:
        _zero_half(data.corpora[0].entry.folder / "tokens")
    assert decoded(prepare(model, chats, *settings)) == result[0]
    if rank == 2:
        os.environ["TUNE_CACHE_DIR"] = str(not_a_folder)
    return [*result, refusal(model, chats)]


def test_ranks_with_no_files_and_an_empty_cache_get_rank_zeros_rows_and_refusals(model, chats, tmp_path):
    first, *others = run_ranks(3, _prepare_on_rank, tmp_path, model, chats)
    assert others == [first, first] and len(first[0]) + len(first[1]) == 24
    assert "nothing to train" in first[3] and "TUNE_CACHE_DIR" in first[4]
