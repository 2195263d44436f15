"""`tune data`."""

import io
import json

import pytest
from rich.console import Console
from tokenizers import Tokenizer

from tests.data.helpers import chatml, prepare, write_rows
from tuner.cli.main import main
from tuner.data.inspection import print_report

PAIRS = [("Q1", "é😀"), ("Q2", "same"), ("Q2", "same"), ("Q3", "yes"), ("q3 ", "no"), ("Q4", "")]


@pytest.fixture
def tune_data(tiny_model, tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [{"question": q, "answer": a, "id": 1} for q, a in PAIRS])

    def run(*arguments, status=0):
        assert main(["data", f"model.path={tiny_model}", f"dataset.path={path}", *arguments]) == status
        return capsys.readouterr()

    return run


def test_json_has_each_training_sequence_in_file_order(tune_data, tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    out, err = tune_data("--json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["input_ids"] for line in lines] == [tokenizer.encode(chatml(pair)[0]).ids for pair in PAIRS[:5]]
    assert lines[1] == {"input_ids": lines[1]["input_ids"], "trained": [0] * 21 + [1] * 5 + [0]}
    assert "nothing to train" in err
    assert tune_data("--json", "--rows", "2").out.splitlines() == out.splitlines()[:2]
    packed = tune_data("--json", "--rows", "all", "dataset.packed=true", "tokenizer.max_seq_len=60").out.splitlines()
    packed = [json.loads(line) for line in packed]
    assert {line.pop("pack") for line in packed} == {0, 1, 2} and packed == lines


def test_the_report_shows_format_counts_lengths_problems_and_marked_rows(tune_data, tmp_path):
    held = write_rows(tmp_path / "val.jsonl", [{"question": each, "answer": "A"} for each in ("Q1", "new")])
    out = tune_data(f"dataset_val.path={held}").out
    for words in [
        "prompt_completion (prompt: question, completion: answer)",
        "5 rows, 135 tokens, 24 trained",
        "median 27",
        f"1 row: nothing to train, so left out ({tmp_path}/rows.jsonl, line 6)",
        "columns not used (dataset.column_map can name them): 'id'",
        f"1 row: a duplicate of an earlier row ({tmp_path}/rows.jsonl, line 3)",
        f"2 rows: the same prompt with different answers ({tmp_path}/rows.jsonl, lines 4, 5)",
        "1 row: the same prompt is trained, so not scored",
        "<|im_start|>assistant\n[[é😀<|im_end|>]]\n",
    ]:
        assert words in out
    assert out.count("\n--- ") == 3 and "\x1b" not in out


def test_a_terminal_gets_colour_and_a_rows_text_stays_text(model, tmp_path):
    hostile = "\x1b[2J[bold]x[/bold] :smile:"
    data = prepare(model, write_rows(tmp_path / "\x1b[31m.jsonl", [{"q": "Q", "a": hostile, hostile: 1}]))
    terminal = Console(file=io.StringIO(), force_terminal=True, color_system="standard", no_color=False, soft_wrap=True)
    print_report(data, 1, terminal)
    out = terminal.file.getvalue()
    assert "\x1b[32m\\x1b[2J[bold]x[/bold] :smile:<|im_end|>\x1b[0m" in out
    assert "\x1b[2J" not in out and "\x1b[31m" not in out


def test_an_ascii_locale_gets_escapes(tune_data, monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    tune_data()
    assert rb"[[\xe9\U0001f600<|im_end|>]]" in stdout.buffer.getvalue()


def test_a_wrong_row_count_is_refused(tune_data):
    assert "neither a number" in tune_data("--rows", "some", status=2).err
