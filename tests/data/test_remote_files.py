"""Data files at a URL give the rows of the same files on a disk."""

import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.stores import s3_prefix
from tests.support.tiers import slow
from tuner.config import load_config, to_yaml
from tuner.config.urls import as_stored, scrubbed, without_credentials
from tuner.data.notes import Notes
from tuner.data.readers.sources import Section, open_rows
from tuner.errors import UserError


def rows_of(path, *more):
    cfg = load_config(None, ["model.path=m", f"dataset.path={path}", *more])
    source = open_rows(Section(cfg, "dataset.0", cfg.dataset[0]))
    return [row["text"] for _, row in source.read(Notes())], [file.name for file in source.files]


def put(url, *texts):
    with fsspec.open(url, "w", skip_instance_cache=True) as file:
        file.write("".join(json.dumps({"text": text}) + "\n" for text in texts))


@pytest.mark.parametrize("store", ["folder", *slow("s3")])
def test_a_file_a_glob_and_a_folder_are_read_as_on_a_disk(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_CACHE_DIR", str(tmp_path / "cache"))
    url = s3_prefix(monkeypatch) if store == "s3" else f"file://{tmp_path}/data"
    put(f"{url}/train-0.jsonl", "a", "b")
    put(f"{url}/train-1.jsonl", "c")
    put(f"{url}/test.jsonl", "held out")
    assert rows_of(f"{url}/train-1.jsonl") == (["c"], [f"{url}/train-1.jsonl"])
    both = (["a", "b", "c"], [f"{url}/train-0.jsonl", f"{url}/train-1.jsonl"])
    assert rows_of(url) == rows_of(f"{url}/") == rows_of(f"{url}/train-*.jsonl") == both
    copies = {path: path.stat().st_ino for path in Path(os.environ["TUNE_CACHE_DIR"]).rglob("*.jsonl")}
    assert "test.jsonl" not in {path.name for path in copies}
    assert rows_of(url, "dataset.split=test")[0] == ["held out"]
    assert rows_of(url) == both and all(path.stat().st_ino == inode for path, inode in copies.items())
    put(f"{url}/train-1.jsonl", "changed")
    assert rows_of(url)[0] == ["a", "b", "changed"]
    with pytest.raises(UserError, match="but there is no such file"):
        rows_of(f"{url}/other.jsonl")


def test_a_web_address_is_one_file_whose_query_is_not_shown(tmp_path):
    put(f"file://{tmp_path}/my rows.jsonl", "a")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        assert rows_of(f"{site}/my%20rows.jsonl?signature=hunter2") == (["a"], [f"{site}/my%20rows.jsonl"])
        with pytest.raises(UserError, match="cannot be read") as refusal:
            rows_of(f"{site}/other.jsonl?signature=hunter2")
        server.shutdown()
    assert "hunter2" not in str(refusal.value)


def test_credentials_in_a_path_are_neither_shown_nor_stored(tmp_path):
    put(f"file://{tmp_path}/rows.jsonl", "a")
    url = f"watched://me:hunter2@{tmp_path}/rows.jsonl"
    assert rows_of(url) == (["a"], [f"watched://{tmp_path}/rows.jsonl"])
    cfg = load_config(None, ["model.path=m", f"dataset.path={url}", "dataset_val.path=https://host/v.csv?sig=hunter2"])
    assert "hunter2" not in to_yaml(cfg) + cfg.describe("dataset.path") + cfg.describe("dataset_val.path")


@pytest.mark.parametrize("query", ["sheet=2", "sheet=2&key=${oc.env:HOME}"])
def test_a_stored_address_that_has_lost_its_query_is_not_fetched(query, tmp_path):
    (tmp_path / "config.yaml").write_text(
        to_yaml(load_config(None, ["model.path=m", f"dataset.path=http://127.0.0.1:1/export?{query}"]))
    )
    cfg = load_config(str(tmp_path / "config.yaml"), [])
    assert to_yaml(cfg) == (tmp_path / "config.yaml").read_text()
    with pytest.raises(UserError, match="without the query that it had"):
        open_rows(Section(cfg, "dataset.0", cfg.dataset[0]))


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/a@b/train-?.jsonl",
        "abfs://container@account.dfs.core.windows.net/run",
        "hf://datasets/acme/rows@v2/train.csv",
        "http://host:8000/a@b.csv",
        "sftp://me:${oc.env:PASSWORD}@host/run",
        "https://host/rows.csv?${oc.env:SIGNATURE}",
        "runs/me:first@home",
    ],
)
def test_what_is_no_secret_stays(url):
    assert without_credentials(url) == as_stored(url) == url


@given(st.one_of(*(st.text(f"aZ09+%=:_-{mark}", min_size=6, max_size=20).map("Z".__add__) for mark in "/@")))
def test_any_password_is_removed(password):
    for url in (f"ftp://me:{password}@host/run", f"cached::s3://me:{password}@host/run"):
        assert without_credentials(url).endswith("://host/run")
        assert password not in scrubbed(f"{url} refused {password}", url)
