"""A data file past a limit is refused by a message that names the limit."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.helpers import refusal
from tuner.data.readers import limits

WIDE = [f"c{number}" for number in range(101)]


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 100)
    monkeypatch.setattr(limits, "MAX_TABLE_ROW_LINES", 100)
    monkeypatch.setattr(limits, "MAX_PYTHON_CELL_CHARACTERS", 100)
    monkeypatch.setattr(limits, "COMPRESSION_WINDOW", 1 << 20)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("wide.csv", f"{','.join(WIDE)}\n" * 2, "more than 100 columns"),
        ("wide.jsonl", json.dumps(dict.fromkeys(WIDE, "x")), "more than 100 columns"),
        ("open.csv", 'q,a\nx,y\nx,"y' + "\n" * 200, "more than 100 lines"),
        ("items.jsonl", json.dumps({"input": [{"type": "function_call", "call_id": "a"}] * 2001}), "2,000 messages"),
        ("cell.jsonl", json.dumps({"messages": repr(["x"] * 50)}), "100 characters at most"),
        ("cell.csv", "messages\n" + "[" * 101 + "1" + "]" * 101, "more than 100 levels"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_row_past_a_limit_is_refused(model, tmp_path, name, content, named):
    (tmp_path / name).write_text(content)
    assert named in refusal(model, tmp_path / name)


def test_skipping_does_not_reread_a_table_without_end(model, tmp_path):
    (tmp_path / "rows.csv").write_text("q,a\n" + "x,y\n" * 50 + 'x",y,"z\n' * 10_000)
    assert "Too many rows are like this one" in refusal(model, tmp_path / "rows.csv", "dataset.on_error=skip")


def test_a_file_that_unpacks_without_end_is_refused(model, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"\n" * (4 << 20)))
    table = pyarrow.table({"text": ["x" * (2 << 20)]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd")
    nulls = pyarrow.ListArray.from_arrays([0, 200_000], pyarrow.nulls(200_000, pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"text": nulls}), tmp_path / "b.parquet")
    for name in ("a.txt.gz", "a.parquet", "b.parquet"):
        assert "more than 500 times its size" in refusal(model, tmp_path / name)
