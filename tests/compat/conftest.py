import sys

import pytest

from tests.compat.helpers import CONFIG, write_rows


@pytest.fixture
def config(tiny_model, tmp_path, monkeypatch):
    """old.yaml in the working folder, with nine rows: two whole steps and one left over."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # tune adds the working folder, whose modules would outlive it
    write_rows(tmp_path / "rows.jsonl", [{"input": f"{n} + {n}?", "output": str(2 * n)} for n in range(9)])
    (tmp_path / "old.yaml").write_text(CONFIG.replace("MODEL", str(tiny_model)))
    return "old.yaml"
